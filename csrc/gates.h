// The scalars by which experts are weighed and recurrent states decay, on any executor.
#pragma once

#include "scalar.h"

namespace logitd {

// A chosen expert's weight under a softmax whose terms, about the highest score, sum to `total`.
inline float expert_weight(float score, float highest, double total, float scale) {
  return float(exponential(score - highest) / total * scale);
}

struct Gate {
  float decay, step;
};

// Of one head of `op::LinearAttention`, at one token.
inline Gate gate_of(float step, float step_bias, float log_rate) {
  // A smaller decay is taken as 0, which keeps slow subnormal numbers out of the state.
  constexpr double kLeastDecay = 1e-20;
  const double x = step + step_bias, softplus = x > 30 ? x : logarithm(1 + exponential(x));
  const double decay = exponential(-exponential(log_rate) * softplus);
  return {decay < kLeastDecay ? 0 : float(decay), float(softplus)};
}

}  // namespace logitd
