// Elementary functions of our own, since those of the C library differ between machines.
#pragma once

#include "vec.h"

namespace logitd {
namespace {

template <size_t N>
LOGITD_INLINE Vec polynomial(Vec x, const float (&highest_first)[N]) {
  Vec sum = splat(highest_first[0]);
  LOGITD_UNROLL
  for (size_t i = 1; i < N; ++i) sum = fma(sum, x, splat(highest_first[i]));
  return sum;
}

// For x <= 0. Below -80 it is 0, which keeps slow subnormal numbers out of what follows.
LOGITD_INLINE Vec exp_negative(Vec x) {
  // Adding this rounds to an integer, and leaves that plus the exponent's bias in the low bits.
  const Vec rounder = splat(0x1.8p23f + 127);
  Vec shifted = fma(x, splat(1.44269504089f), rounder);
  Vec power = shifted - rounder;
  Vec rest = fma(power, splat(-0.693145751953125f), x);
  rest = fma(power, splat(-1.42860682031e-6f), rest);
  constexpr float kTaylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  Vec result = polynomial(rest, kTaylor) * low_bits_to_exponent(shifted);
  return if_less(x, splat(-80), splat(0), result);
}

LOGITD_INLINE Vec sigmoid(Vec x) {
  Vec small = exp_negative(splat(0) - magnitude(x));
  return if_less(x, splat(0), small, splat(1)) / (splat(1) + small);
}

LOGITD_INLINE Vec hyperbolic_tangent(Vec x) {
  constexpr float kTaylor[] = {21844.f / 6081075, -1382.f / 155925, 62.f / 2835,
                               -17.f / 315,       2.f / 15,         -1.f / 3};
  Vec square = x * x;
  Vec near_zero = fma(x * square, polynomial(square, kTaylor), x);
  Vec small = exp_negative(splat(-2) * magnitude(x));
  Vec far = (splat(1) - small) / (splat(1) + small);
  return if_less(magnitude(x), splat(0.4f), near_zero, if_less(x, splat(0), splat(0) - far, far));
}

// The standard normal distribution function. Its tail is exp(-x^2 / 2) t P(t), where
// t = 1 / (1 + 0.3 |x|) and P is a least-squares fit for relative error on |x| < 14.
LOGITD_INLINE Vec normal_cdf(Vec x) {
  constexpr float kFit[] = {4.610859977e-03f,  1.476113526e-02f, -1.171343999e-01f,
                            1.641252602e-01f,  -2.698638726e-02f, 1.182216639e-01f,
                            1.023040287e-01f,  1.204527542e-01f, 1.196451282e-01f};
  Vec t = splat(1) / fma(magnitude(x), splat(0.3f), splat(1));
  Vec tail = exp_negative(splat(-0.5f) * x * x) * t * polynomial(t, kFit);
  return if_less(x, splat(0), tail, splat(1) - tail);
}

}  // namespace
}  // namespace logitd
