// The steps of recurrent layers. Prefill runs them token by token, just as decoding does: the
// chunked forms would make the bits depend on where a batch was cut.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace logitd {
namespace {

void add_products(const float* a, const float* b, int n, float* out) {
  for_vectors(n, [&](int i, int count) __attribute__((always_inline)) {
    const Vec sum = load_some(out + i, count, 0);
    store_some(out + i, count, fma(load_some(a + i, count, 0), load_some(b + i, count, 0), sum));
  });
}

// Each column has two chains over the key's dimensions: one recalls, and the other reads out.
void delta_step(const DeltaStep& step) {
  constexpr int kVectors = kDeltaColumns / kLanes;
  const Vec decay = splat(step.decay);
  const float *query = step.query, *key = step.key;
  const float* const before = step.before;
  float* const after = step.after;
  const int size = step.key_size;
  Vec sums[kVectors] = {}, errors[kVectors];
  for (int k = 0, recalled = step.recalls ? size : 0; k < recalled; ++k) {
    LOGITD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      add_product(sums[v], key + k, load(before + k * kDeltaColumns + v * kLanes));
    }
  }
  float lanes[kDeltaColumns] = {};
  std::memcpy(lanes, step.value, step.columns * sizeof(float));
  LOGITD_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    errors[v] = (load(lanes + v * kLanes) - sums[v] * decay) * splat(step.beta);
    sums[v] = splat(0);
  }
  for (int k = 0; k < size; ++k) {
    const Vec written = splat(key[k]), read = splat(query[k]);
    LOGITD_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = k * kDeltaColumns + v * kLanes;
      const Vec updated = fma(written, errors[v], load(before + at) * decay);
      store(after + at, updated);
      add_product(sums[v], read, updated);
    }
  }
  LOGITD_UNROLL
  for (int v = 0; v < kVectors; ++v) store(lanes + v * kLanes, sums[v]);
  std::memcpy(step.out, lanes, step.columns * sizeof(float));
}

}  // namespace
}  // namespace logitd
