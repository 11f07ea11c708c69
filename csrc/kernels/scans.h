// Passes over a whole row of logits that a processor makes on one thread.
#pragma once

#include "rows.h"

namespace logitd {
namespace {

float maximum(const float* x, int n) {
  Vec a = splat(-kInfinity), b = a;
  int done = 0;
  for (; done + 2 * kLanes <= n; done += 2 * kLanes) {
    a = larger(load(x + done), a);
    b = larger(load(x + done + kLanes), b);
  }
  for_vectors(n - done, [&](int i, int count) {
    a = larger(load_some(x + done + i, count, -kInfinity), a);
  });
  float lanes[kLanes], most = -kInfinity;
  store(lanes, larger(a, b));
  for (float lane : lanes) most = lane > most ? lane : most;
  return most;
}

Moments moments(const float* logprobs, int n) {
  const float most = maximum(logprobs, n);
  return moments_of(sum_powers(logprobs, n, most), most);
}

void subtract(const float* x, int n, double amount, float* out) {
  for (int i = 0; i < n; ++i) out[i] = logprob_of(x[i], amount);
}

int find_above(const float* x, int begin, int end, float threshold, int32_t* out) {
  int found = 0;
  for_vectors(end - begin, [&](int i, int count) {
    if (!any_less(splat(threshold), load_some(x + begin + i, count, threshold))) return;
    for (int index = begin + i; index < begin + i + count; ++index) {
      out[found] = index;
      found += x[index] > threshold;
    }
  });
  return found;
}

}  // namespace
}  // namespace logitd
