#pragma once

#include <optional>

#include "../executor.h"
#include "attention.h"
#include "head.h"
#include "recurrence.h"

namespace logitd::cuda {

// The first part of a graph that a GPU has no kernel for, if there is one.
std::optional<std::string> lacking_part(const Graph& graph);

// The executor of a GPU. A step uploads its plans, and then only launches kernels.
class Network final : public Executor {
 public:
  // Tables that stay on disk for a processor are on the device here, and are never rounded.
  Network(Graph graph, std::vector<SharedWeights> weights, std::vector<SharedWeights> tables,
          Numerics numerics, std::shared_ptr<Device> device);

  // It has no slots, so it can outlive the network at little cost.
  std::shared_ptr<Head> head() const { return head_; }
  size_t slot_bytes() const override;
  size_t state_bytes() const override { return recurrence_.state_bytes(); }
  void centre_head(std::vector<float> logits) override {
    head_->set_centre(hidden_centre(), std::move(logits));
  }

 private:
  void resize(int slots, int states) override;
  void step(const std::vector<Segment>& segments) override;
  void fill(const int32_t* slots, int count, const std::vector<Readout>& readouts) override {
    head_->read(hidden_, slots, count, readouts);
  }
  std::vector<float> cached_keys(int kv_layer, int slot) const override {
    return attention_.cached_keys(kv_layer, slot);
  }
  void centre_keys(int kv_layer, std::vector<float> centre) override {
    attention_.centre_keys(kv_layer, centre);
  }

  const SharedWeights& weights(MatrixRef matrix, bool mapped = false) const;
  const Matrix* matrices_of(const std::vector<MatrixRef>& experts);
  void upload_tokens();
  void begin_layer(int layer, const std::vector<Segment>& segments);
  void fetch_taps(const std::vector<Segment>& segments) const;
  Rows at(View view) const;
  Rows at(const std::optional<View>& view) const { return view ? at(*view) : Rows{}; }

  void run(const op::Embed& op);
  void run(const op::Normalise& op);
  void run(const op::Linear& op);
  void run(const op::Activate& op);
  void run(const op::Scale& op);
  void run(const op::ScaleByPosition& op);
  void run(const op::RopeTable& op);
  void run(const op::Attention& op);
  void run(const op::Experts& op);
  void run(const op::Convolve& op);
  void run(const op::LinearAttention& op);
  // `lacking_part` has refused the others.
  template <class Other>
  void run(const Other&) {}

  std::shared_ptr<Device> device_;
  std::vector<SharedWeights> weights_, tables_;
  std::shared_ptr<Head> head_;
  Constants constants_{*device_};
  Products products_;
  Attention attention_;
  Recurrence recurrence_{*device_, constants_, graph_};
  Scratch hidden_room_{*device_};
  Rows hidden_{};
  std::map<const MatrixRef*, std::pair<Scratch, const Matrix*>> experts_;

  // Of the current step.
  const int32_t *ids_ = nullptr, *positions_ = nullptr, *slots_ = nullptr;
  std::vector<Scratch> buffer_rooms_;
  std::vector<Rows> buffers_;
  float* tapped_ = nullptr;
  Scratch token_room_{*device_}, lensed_{*device_}, tap_room_{*device_};
  Scratch choices_{*device_}, sources_{*device_}, tiles_{*device_}, inner_{*device_},
      outer_{*device_};
};

}  // namespace logitd::cuda
