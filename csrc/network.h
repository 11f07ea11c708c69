#pragma once

#include <memory>
#include <vector>

#include "attention.h"
#include "executor.h"
#include "experts.h"
#include "head.h"
#include "indexer.h"
#include "low_rank.h"
#include "mapped_table.h"
#include "recurrence.h"

namespace logitd {

// The executor of the processor. Several networks may share a pool, and then take turns.
class Network final : public Executor {
 public:
  Network(Graph graph, std::vector<Projection> weights, std::vector<MappedTable> tables,
          Numerics numerics, std::shared_ptr<Pool> pool);

  Head& head() { return head_; }
  int hidden_size() const override { return head_.width(); }
  size_t slot_bytes() const override;
  size_t state_bytes() const override { return recurrence_.state_bytes(); }
  void centre_head(std::vector<float> logits) override {
    head_.set_centre(hidden_centre(), std::move(logits));
  }

 private:
  // Where a layer of the graph's KV cache lives.
  struct KvLayer {
    Attention* attention;
    int layer;
  };

  void resize(int slots, int states) override;
  void step(const std::vector<Segment>& segments) override;
  void fill(const int32_t* slots, int count, const std::vector<Readout>& readouts) override {
    head_.read(slots, count, readouts);
  }
  std::vector<float> cached_keys(int kv_layer, int slot) const override;
  void centre_keys(int kv_layer, std::vector<float> centre) override;

  const MappedTable& mapped(MatrixRef table) const;
  void begin_layer(int layer);
  Rows at(View view) const;
  template <class Body>
  void each_row(const Body& body);

  void run(const op::Embed& op);
  void run(const op::EmbedNgrams& op);
  void run(const op::Normalise& op);
  void run(const op::Linear& op);
  void run(const op::LinearByHead& op);
  void run(const op::LowRank& op);
  void run(const op::Activate& op);
  void run(const op::Scale& op);
  void run(const op::Similarity& op);
  void run(const op::ScaleByPosition& op);
  void run(const op::RopeTable& op);
  void run(const op::Attention& op);
  void run(const op::Experts& op);
  void run(const op::Convolve& op);
  void run(const op::LinearAttention& op);

  PackedWeights weights_;
  std::vector<MappedTable> tables_;
  std::shared_ptr<Pool> pool_;
  Head head_;
  Experts experts_;
  LowRank low_rank_;
  Recurrence recurrence_;
  Indexer indexer_;
  std::vector<std::unique_ptr<Attention>> attentions_;  // one for each shape of heads
  std::vector<KvLayer> kv_layers_;
  std::vector<Extent> extents_;  // of the linear layers and the head, in their order

  // Of the current step.
  const std::vector<Segment>* segments_ = nullptr;
  std::vector<Pages> buffers_;
  Pages lensed_;  // the streams that wait for the final norm
  Products products_;
  size_t extents_used_ = 0;
};

}  // namespace logitd
