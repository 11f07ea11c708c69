// How a processor lays out the queries of an attention on integers.
#pragma once

#include "dots.h"
#include "softmax.h"

namespace logitd {
namespace {

// The parts of `Queries::scratch`, and of a softmax. Each has a column for every lane.
struct Lanes {
  explicit Lanes(const Queries& job)
      : stride(job.lanes()), words(job.width() / 2), codes(job.scratch),
        scales(codes + words * stride), begins(scales + stride), ends(begins + stride),
        spare(ends + stride) {}

  float* highest(float* softmax) const { return softmax; }
  float* total(float* softmax) const { return softmax + stride; }
  float* out(float* softmax, int dimension) const { return softmax + (2 + dimension) * stride; }

  LOGITD_INLINE void prefetch(const float* record) const {
    for (int i = 0; i <= words; i += kPanel) __builtin_prefetch(record + i, 0, 2);
  }

  const ptrdiff_t stride, words;
  float *const codes, *const scales, *const begins, *const ends, *const spare;
};

LOGITD_INLINE Words words_at(const float* from) {
  return load_words(reinterpret_cast<const std::byte*>(from));
}

}  // namespace
}  // namespace logitd
