#pragma once

#include "../readout.h"
#include "products.h"

namespace logitd::cuda {

// The output head. It reads hidden states that are on the device, and only its results come back.
class Head {
 public:
  Head(std::shared_ptr<Device> device, SharedWeights weights, float logit_cap);

  int width() const { return weights_->depth(); }
  int vocabulary() const { return weights_->outputs(); }
  // See `Executor::centre_head`.
  void set_centre(const std::vector<float>& centre, std::vector<float> logits);

  // As `Executor::read`, with no checks. `hidden` has a row for each slot.
  void read(Rows hidden, const int32_t* slots, int count, const std::vector<Readout>& readouts);
  // The logits of hidden states on the host, with the bits that `read` sees.
  void logits(const float* hidden_states, int count, float* out);

 private:
  // Some rows of one readout, from number `first` on.
  struct Part {
    size_t first;
    int count;
    Products::Inputs hidden;
    Logits logits;  // if the readout needs them
  };

  int block_rows() const;
  Logits compute(Products::Inputs hidden);
  Rows logprobs_of(const Part& part);

  void take(const readout::Summary& out, const Part& part);
  void take(const readout::WholeRows& out, const Part& part);
  void take(const readout::Divergences& out, const Part& part);
  void take(const readout::Measurements& out, const Part& part);
  void take(const readout::TokenLogits& out, const Part& part);
  void take(const readout::HiddenStates& out, const Part& part);

  std::shared_ptr<Device> device_;
  SharedWeights weights_;
  float logit_cap_;
  Products products_;
  const float* centre_ = nullptr;
  Scratch centre_room_{*device_}, slots_{*device_}, logits_{*device_}, totals_{*device_};
  // For one readout at a time.
  Scratch rows_{*device_}, work_{*device_}, given_{*device_}, results_{*device_};
};

}  // namespace logitd::cuda
