#pragma once

#include <vector>

#include "matrix.h"
#include "readout.h"

namespace logitd {

// The output head, and the final hidden state of each slot, from which it can always run again.
// If an adapter updates the head, each state ends with the number of its own adapter.
class Head {
 public:
  // LoRA. It is empty for an adapter that leaves the head alone.
  struct Update {
    Weights down, up;
    float scale;
  };

  Head(std::shared_ptr<Pool> pool, Weights matrix, float logit_cap,
       std::vector<Update> updates = {})
      : shared_pool_(std::move(pool)),
        matrix_(std::move(matrix)),
        logit_cap_(logit_cap),
        updates_(std::move(updates)) {}

  // Shares the weights and has no slots, so it can outlive the network at little cost.
  Head without_slots() const {
    Head head(shared_pool_, matrix_, logit_cap_, updates_);
    head.centre_ = centre_;
    return head;
  }

  // See `Executor::centre_head`.
  void set_centre(std::vector<float> centre, std::vector<float> logits);

  int depth() const { return matrix_->depth(); }
  int width() const { return depth() + !updates_.empty(); }  // of a hidden state
  int vocabulary() const { return matrix_->outputs(); }
  size_t slot_bytes() const { return width() * sizeof(float); }
  void allocate(int slots) { hidden_ = Pages(slots * slot_bytes()); }
  float* hidden_state(int slot) const { return hidden_.floats() + size_t(slot) * width(); }
  void store(int slot, const float* row, int adapter) const;

  // As `Executor::read`, with no checks.
  void read(const int32_t* slots, int count, const std::vector<Readout>& readouts);
  // The logits of given hidden states, with the bits that `read` sees.
  void logits(const float* hidden_states, int count, float* out);

 private:
  void copy_centred(const float* hidden_state, float* out) const;
  const Update* update_of(const float* hidden_state) const;
  void add_update(const Update& update, Rows in, int rows, Rows logits);
  // Fills a readout that needs no whole rows of logits.
  void read_directly(const int32_t* slots, const Readout& readout) const;
  // Calls take(row, logits, thread) for each row, whose input is hidden_state_of(row).
  template <class Source, class Take>
  void run(int count, const Source& hidden_state_of, const Take& take);

  std::shared_ptr<Pool> shared_pool_;
  Pool& pool_ = *shared_pool_;
  Weights matrix_;
  float logit_cap_;
  std::vector<Update> updates_;  // of each adapter from number 1 on, or of none
  std::vector<float> centre_;    // may be empty
  Pages hidden_, inputs_, logits_, scratch_, narrow_, wide_;
  Products products_;
};

}  // namespace logitd
