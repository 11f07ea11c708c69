#pragma once

#include <vector>

#include "graph.h"
#include "segment.h"

namespace logitd {

// Runs the layers that carry state from token to token, and owns that state.
//
// A task takes a strip of columns through all of a step's segments in order. The strip's state then
// stays in the core's cache while the tokens pass, and no two threads touch the same memory.
class Recurrence {
 public:
  struct DeltaRows {
    Rows queries, keys, values, steps, betas, out;
  };

  Recurrence(Pool& pool, size_t token_floats, size_t state_floats)
      : pool_(pool), token_floats_(token_floats), state_floats_(state_floats) {}

  void allocate(int slots, int states);
  // The segments must last until the step's end.
  void plan(const std::vector<Segment>& segments);
  void convolve(const op::Convolve& op, Rows in, Rows out);
  void delta_rule(const op::DeltaRule& op, int rows, const DeltaRows& at);

 private:
  float* of_token(int slot) const { return tokens_.floats() + slot * token_floats_; }
  float* of_state(int state) const { return states_.floats() + state * state_floats_; }
  template <class Step>
  void carry(size_t offset, size_t floats, float* scratch, const Step& step) const;

  Pool& pool_;
  size_t token_floats_, state_floats_;
  int state_count_ = 0;
  Pages tokens_, states_, scratch_;
  const std::vector<Segment>* segments_ = nullptr;
};

}  // namespace logitd
