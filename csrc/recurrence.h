#pragma once

#include <vector>

#include "matrix.h"
#include "segment.h"

namespace logitd {

// Runs the layers that carry state from token to token, and owns that state.
//
// A task takes a strip of columns through all of a step's segments in order. The strip's state then
// stays in the core's cache while the tokens pass, and no two threads touch the same memory.
class Recurrence {
 public:
  struct AttentionRows {
    Rows queries, keys, values, steps, betas, out;
  };

  Recurrence(Pool& pool, const Graph& graph);

  size_t slot_bytes() const { return total_.token * sizeof(float); }
  size_t state_bytes() const { return total_.state * sizeof(float); }
  void allocate(int slots, int states);
  // The segments must last until the step's end, and the operations run in the graph's order.
  void plan(const std::vector<Segment>& segments);
  void convolve(const op::Convolve& op, Rows in, Rows out);
  void attend(const op::LinearAttention& op, int rows, const AttentionRows& at);

 private:
  // Floats that each token keeps, and floats of the state that is kept only after some tokens.
  struct Sizes {
    size_t token = 0, state = 0;

    // Each makes room for an operation, and returns where that room begins.
    size_t add(const op::Convolve& op);
    size_t add(const op::LinearAttention& op);
  };

  float* of_token(int slot) const { return tokens_.floats() + slot * total_.token; }
  float* of_state(int state) const { return states_.floats() + state * total_.state; }
  template <class Step>
  void carry(size_t offset, size_t floats, float* scratch, const Step& step) const;

  Pool& pool_;
  Sizes total_, used_;  // by all operations, and by those that have run in this step
  Pages tokens_, states_, scratch_, gates_;
  const std::vector<Segment>* segments_ = nullptr;
};

}  // namespace logitd
