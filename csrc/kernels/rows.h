// Operations on one row: norms, activations, and the passes of a softmax. A GPU runs them too, on
// pieces of a row.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace logitd {
namespace {

struct Spread {
  float mean, unit;
};

LOGITD_INLINE Spread spread_of(const float* in, int n, float epsilon, bool centred) {
  float mean = 0;
  if (centred) {
    Sum sum;
    for_vectors(n, [&](int i, int count) { sum.add(load_some(in + i, count, 0), count); });
    mean = sum_lanes(sum) / float(n);
  }
  Sum squares;
  for_vectors(n, [&](int i, int count) {
    Vec x = load_some(in + i, count, mean) - splat(mean);
    squares.add_product(x, x, count);
  });
  return {mean, 1 / __builtin_sqrtf(sum_lanes(squares) / float(n) + epsilon)};
}

LOGITD_INLINE void rescale(const float* in, int n, Spread spread, const float* weight,
                           const float* bias, bool accumulate, float* out) {
  const Vec mean = splat(spread.mean), unit = splat(spread.unit);
  for_vectors(n, [&](int i, int count) {
    Vec x = (load_some(in + i, count, 0) - mean) * unit * load_some(weight + i, count, 0);
    if (bias) x = x + load_some(bias + i, count, 0);
    if (accumulate) x = x + load_some(out + i, count, 0);
    store_some(out + i, count, x);
  });
}

inline void normalise(const float* in, int n, const float* weight, const float* bias, float epsilon,
                      bool centred, bool accumulate, float* out) {
  rescale(in, n, spread_of(in, n, epsilon, centred), weight, bias, accumulate, out);
}

template <class Function>
LOGITD_INLINE void map(const float* in, const float* times, int n, float* out, Function function) {
  for_vectors(n, [&](int i, int count) __attribute__((always_inline)) {
    Vec y = function(load_some(in + i, count, 0));
    store_some(out + i, count, times ? y * load_some(times + i, count, 0) : y);
  });
}

// Calls body(function) with the function of a `Vec`.
template <class Body>
LOGITD_INLINE void with_activation(Activation kind, Body body) {
  switch (kind) {
    case Activation::Silu:
      return body([](Vec x) { return x * sigmoid(x); });
    case Activation::Gelu:
      return body([](Vec x) { return x * normal_cdf(x); });
    case Activation::GeluTanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation.
      return body([](Vec x) {
        return x * sigmoid(splat(1.59576912161f) * fma(splat(0.044715f) * x * x, x, x));
      });
    case Activation::Relu:
      return body([](Vec x) { return larger(splat(0), x); });
    case Activation::ReluSquared:
      return body([](Vec x) { return larger(splat(0), x) * larger(splat(0), x); });
    case Activation::Sigmoid:
      return body([](Vec x) { return sigmoid(x); });
    case Activation::Identity:
      return body([](Vec x) { return x; });
  }
}

inline void activate(Activation kind, const float* in, const float* times, int n, float* out) {
  with_activation(kind, [&](auto function) LOGITD_LAMBDA { map(in, times, n, out, function); });
}

LOGITD_INLINE Vec clamped_swiglu_of(Vec gate, Vec up, float slope, float limit) {
  const Vec high = splat(limit), low = splat(-limit);
  gate = if_less(high, gate, high, gate);
  up = if_less(high, up, high, if_less(up, low, low, up));
  return gate * sigmoid(gate * splat(slope)) * (up + splat(1));
}

inline void clamped_swiglu(const float* gate, const float* up, int n, float slope, float limit,
                           float* out) {
  for_vectors(n, [&](int i, int count) __attribute__((always_inline)) {
    const Vec g = load_some(gate + i, count, 0), u = load_some(up + i, count, 0);
    store_some(out + i, count, clamped_swiglu_of(g, u, slope, limit));
  });
}

void scale(const float* in, int n, float factor, bool accumulate, float* out) {
  for_vectors(n, [&](int i, int count) __attribute__((always_inline)) {
    const Vec x = load_some(in + i, count, 0) * splat(factor);
    store_some(out + i, count, accumulate ? x + load_some(out + i, count, 0) : x);
  });
}

void soft_cap(float* x, int n, float cap) {
  map(x, nullptr, n, x, [&](Vec v) { return hyperbolic_tangent(v / splat(cap)) * splat(cap); });
}

// A long sum is cut into runs that are added in double, so that a vocabulary's long tail is not
// rounded away. Changing it changes the numerics.
constexpr int kSumRun = 256;

template <class Exponent>
LOGITD_INLINE double sum_exponentials(const float* x, int n, float* out, Exponent exponent) {
  double total = 0;
  for (int first = 0; first < n; first += kSumRun) {
    Sum sum;
    for_vectors(lesser(kSumRun, n - first), [&](int i, int count) __attribute__((always_inline)) {
      Vec term = exp_negative(exponent(load_some(x + first + i, count, -kInfinity)));
      if (out) store_some(out + first + i, count, term);
      sum.add(term, count);
    });
    total += sum_lanes(sum);
  }
  return total;
}

double exponentials(const float* x, int n, float shift, float divisor, float* out) {
  const Vec origin = splat(shift), unit = splat(divisor);
  if (divisor == 1) return sum_exponentials(x, n, out, [&](Vec v) { return v - origin; });
  return sum_exponentials(x, n, out, [&](Vec v) { return (v - origin) / unit; });
}

// With u = log(q / p), KL is the sum of p (e^u - 1 - u), as p and q each add up to one. No term is
// negative, so none cancels another, and an error in either total counts only by its square.
double divergence(const float* from, double from_total, const float* to, double to_total, int n) {
  constexpr float kTaylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f};
  const Vec from_shift = splat(float(from_total)), to_shift = splat(float(to_total));
  const Vec shift = splat(float(to_total - from_total));
  double total = 0;
  for (int first = 0; first < n; first += kSumRun) {
    Sum sum;
    for_vectors(lesser(kSumRun, n - first), [&](int i, int count) __attribute__((always_inline)) {
      const Vec x = load_some(from + first + i, count, -kInfinity);
      const Vec y = load_some(to + first + i, count, -kInfinity);
      const Vec p = exp_negative(x - from_shift), q = exp_negative(y - to_shift), u = y - x - shift;
      const Vec near = p * (u * u) * polynomial(u, kTaylor), far = q - p * (splat(1) + u);
      sum.add(if_less(magnitude(u), splat(0.5f), near, if_less(splat(0), p, far, q)), count);
    });
    total += sum_lanes(sum);
  }
  return total;
}

struct Powers {
  double total, gaps, squares;
};

// About the largest logprob, so that a flat row's variance is not cancelled away.
Powers sum_powers(const float* logprobs, int n, float most) {
  const Vec origin = splat(most), weightless = splat(-100);  // as 0 x infinity is not a number
  double total = 0, gaps = 0, squares = 0;
  for (int first = 0; first < n; first += kSumRun) {
    Sum sum, gap_sum, square_sum;
    for_vectors(lesser(kSumRun, n - first), [&](int i, int count) __attribute__((always_inline)) {
      const Vec gap = larger(load_some(logprobs + first + i, count, -kInfinity) - origin, weightless);
      const Vec weight = exp_negative(gap), weighted = weight * gap;
      sum.add(weight, count);
      gap_sum.add(weighted, count);
      square_sum.add_product(weighted, gap, count);
    });
    total += sum_lanes(sum), gaps += sum_lanes(gap_sum), squares += sum_lanes(square_sum);
  }
  return {total, gaps, squares};
}

Moments moments_of(Powers sums, float most) {
  const double mean = sums.gaps / sums.total, entropy = -most - mean;
  const double variance = sums.squares / sums.total - mean * mean;
  return {entropy > 0 ? float(entropy) : 0, variance > 0 ? float(variance) : 0};
}

LOGITD_INLINE float logprob_of(float logit, double log_sum_exp) {
  return float(double(logit) - log_sum_exp);
}

// The steps of attention's softmax on a cache of floats, for one query.
struct Softmax {
  // Caps some scores in place, which takes their scale into them.
  LOGITD_INLINE static void cap(float* scores, int n, float factor, float limit) {
    scale(scores, n, factor, false, scores), soft_cap(scores, n, limit);
  }

  // `most` is the highest score once it is capped, and `sink` is null if there is none.
  LOGITD_INLINE Softmax(float most, float scale, float limit, const float* sink)
      : factor(limit != 0 ? 1 : scale),
        sink_score(sink ? *sink / factor : -kInfinity),
        highest(sink_score > most ? sink_score : most) {}

  // Turns scores into weights, and sums those.
  LOGITD_INLINE double weigh(float* scores, int n) const {
    return sum_exponentials(scores, n, scores,
                            [steps = *this](Vec v) { return steps.exponent(v); });
  }

  // A sink comes last.
  LOGITD_INLINE float total(double weights) const {
    if (sink_score == -kInfinity) return float(weights);
    return float(weights + first_lane(exp_negative(exponent(splat(sink_score)))));
  }

  LOGITD_INLINE Vec exponent(Vec score) const { return (score - splat(highest)) * splat(factor); }

  const float factor, sink_score, highest;
};

}  // namespace
}  // namespace logitd
