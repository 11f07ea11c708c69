#pragma once

#include "../graph.h"
#include "../segment.h"
#include "device.h"

namespace logitd::cuda {

// Runs the layers that carry state from token to token, and owns that state.
class Recurrence {
 public:
  struct AttentionRows {
    Rows queries, keys, values, steps, betas, out;  // `betas` may be null
  };

  Recurrence(Device& device, Constants& constants, const Graph& graph);

  size_t slot_bytes() const { return token_floats_ * sizeof(float); }
  size_t state_bytes() const { return state_floats_ * sizeof(float); }
  void resize(int slots, int states);
  void plan(const std::vector<Segment>& segments);
  // `slots` are those that the rows are stored to.
  void convolve(const op::Convolve& op, int rows, const int32_t* slots, Rows in, Rows out);
  void attend(const op::LinearAttention& op, int rows, const AttentionRows& at);

 private:
  void plan_carries(const std::vector<Segment>& segments);
  Carrying carrying(const void* op) const;

  Device& device_;
  Constants& constants_;
  size_t token_floats_ = 0, state_floats_ = 0;
  std::map<const void*, size_t> offsets_;  // of each operation's floats, in a token's or a state's
  float *tokens_ = nullptr, *states_ = nullptr;
  Scratch token_room_{device_}, state_room_{device_}, gates_{device_};

  // Of the current step.
  Carrying carries_{};
  int runs_ = 0;
  const int32_t* earlier_ = nullptr;
  Scratch carry_room_{device_}, start_room_{device_}, earlier_room_{device_};
};

}  // namespace logitd::cuda
