// The softmax of attention on a cache of 16-bit integers.
//
// It is online, in powers of two, and takes one run of positions at a time:
//
//   score = float(query . key) * the key's scale * the query's
//   highest = the larger of itself and the run's scores; kept = 2^(what it was - highest)
//   weight = 2^(score - highest), and share = weight * the value's scale
//   total = fma(total, kept, the weights' sum)
//   out = fma(float(rounded shares . values), the shares' unit, out * kept)
//
// Runs and stretches are fixed by position, so no bit depends on the batch. A masked position has
// a weight of exactly zero, and a run that is all masked changes nothing.
#pragma once

#include "../kernels/functions.h"
#include "dots.h"
#include "rounding.h"

namespace logitd {
namespace {

constexpr float kLog2E = 1.44269504089f, kLowest = -__FLT_MAX__;
// A run's shares are rounded to sum to about this, so none passes 32,767, nor their product 2^31.
constexpr float kShares = 32768 - kRun;

// For x <= 0, within 3e-6. It is exactly 1 at 0, and 0 below -60, which keeps subnormals out.
LOGITD_INLINE Vec power_of_two_negative(Vec x) {
  constexpr float kFit[] = {0.00958285294f, 0.0559064262f, 0.240240991f, 0.693124175f, 1};
  const Vec rounder = splat(kRounder + 127), shifted = x + rounder;
  const Vec result = polynomial(x - (shifted - rounder), kFit) * low_bits_to_exponent(shifted);
  return if_less(x, splat(-60), splat(0), result);
}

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

LOGITD_INLINE Vec capped(Vec scores, float cap) {
  return hyperbolic_tangent(scores) * splat(cap * kLog2E);
}

LOGITD_INLINE Vec masked(Vec scores, Vec positions, Vec begin, Vec end) {
  const Vec hidden = splat(-kInfinity);
  return if_less(positions, begin, hidden, if_less(positions, end, scores, hidden));
}

// How a run's shares are rounded, given their sum.
struct Shares {
  Shares() = default;
  LOGITD_INLINE explicit Shares(Vec sum)
      : factor(if_less(sum, splat(kLeastLargest), splat(0), splat(kShares) / sum)),
        unit(sum * splat(1 / kShares)) {}

  // The integer is in the low bits.
  LOGITD_INLINE Vec round(Vec share) const { return fma(share, factor, splat(kRounder)); }
  LOGITD_INLINE Vec add(Words products, Vec out, Vec kept) const {
    return fma(sums_as_floats<Dot::Halves>(products), unit, out * kept);
  }

  Vec factor, unit;
};

LOGITD_INLINE Words words_at(const float* from) {
  return load_words(reinterpret_cast<const std::byte*>(from));
}

}  // namespace
}  // namespace logitd
