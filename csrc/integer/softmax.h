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

// What a query's own scale is multiplied by.
LOGITD_INLINE float query_factor(float scale, float cap) {
  return cap != 0 ? scale / cap : scale * kLog2E;
}

// Only scores are masked, so a value that is not finite must show through its key.
LOGITD_INLINE void pass_on_overflow(float& key_scale, float& value_scale) {
  if (value_scale != value_scale) key_scale = value_scale, value_scale = 0;
}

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
  LOGITD_INLINE Vec add(Vec products, Vec out, Vec kept) const {
    return fma(products, unit, out * kept);
  }

  Vec factor, unit;
};

// Adds a later stretch's sums to those so far. One that was all masked changes nothing.
struct Merge {
  LOGITD_INLINE Merge(Vec first, Vec later)
      : highest(larger(first, later)),
        kept(power_of_two_negative(first - highest)),
        added(power_of_two_negative(later - highest)) {}

  LOGITD_INLINE Vec operator()(Vec sum, Vec later) const { return fma(later, added, sum * kept); }

  const Vec highest, kept, added;
};

// What a query's outputs are multiplied by in the end. A sink comes last, and may be null.
LOGITD_INLINE Vec final_factor(Vec highest, Vec total, const Vec* sink) {
  if (!sink) return splat(1) / total;
  const Merge merge(highest, *sink * splat(kLog2E));
  return merge.kept / fma(total, merge.kept, merge.added);
}

// Adding zero removes the sign of one, which a masked run may or may not have done.
LOGITD_INLINE Vec finished(Vec out, Vec factor) { return fma(out, factor, splat(0)); }

}  // namespace
}  // namespace logitd
