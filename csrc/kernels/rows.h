// Operations on one row: norms, activations, and the passes of a softmax.
#pragma once

#include "functions.h"
#include "kernels.h"

namespace logitd {
namespace {

void normalise(const float* in, int n, const float* weight, const float* bias, float epsilon,
               bool centred, bool accumulate, float* out) {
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
  const Vec unit = splat(1 / __builtin_sqrtf(sum_lanes(squares) / float(n) + epsilon));
  for_vectors(n, [&](int i, int count) {
    Vec x = (load_some(in + i, count, 0) - splat(mean)) * unit * load_some(weight + i, count, 0);
    if (bias) x = x + load_some(bias + i, count, 0);
    if (accumulate) x = x + load_some(out + i, count, 0);
    store_some(out + i, count, x);
  });
}

template <class Function>
LOGITD_INLINE void map(const float* in, const float* times, int n, float* out, Function function) {
  for_vectors(n, [&](int i, int count) __attribute__((always_inline)) {
    Vec y = function(load_some(in + i, count, 0));
    store_some(out + i, count, times ? y * load_some(times + i, count, 0) : y);
  });
}

void activate(Activation kind, const float* in, const float* times, int n, float* out) {
  switch (kind) {
    case Activation::Silu:
      return map(in, times, n, out, [](Vec x) { return x * sigmoid(x); });
    case Activation::Gelu:
      return map(in, times, n, out, [](Vec x) { return x * normal_cdf(x); });
    case Activation::GeluTanh:
      // (1 + tanh(u)) / 2 is sigmoid(2u), which loses nothing to cancellation.
      return map(in, times, n, out, [](Vec x) {
        return x * sigmoid(splat(1.59576912161f) * fma(splat(0.044715f) * x * x, x, x));
      });
    case Activation::Relu:
      return map(in, times, n, out, [](Vec x) { return larger(splat(0), x); });
    case Activation::ReluSquared:
      return map(in, times, n, out, [](Vec x) { return larger(splat(0), x) * larger(splat(0), x); });
    case Activation::Sigmoid:
      return map(in, times, n, out, [](Vec x) { return sigmoid(x); });
    case Activation::Identity:
      return map(in, times, n, out, [](Vec x) { return x; });
  }
}

void clamped_swiglu(const float* gate, const float* up, int n, float slope, float limit,
                    float* out) {
  const Vec high = splat(limit), low = splat(-limit);
  for_vectors(n, [&](int i, int count) __attribute__((always_inline)) {
    Vec g = load_some(gate + i, count, 0), u = load_some(up + i, count, 0);
    g = if_less(high, g, high, g);
    u = if_less(high, u, high, if_less(u, low, low, u));
    store_some(out + i, count, g * sigmoid(g * splat(slope)) * (u + splat(1)));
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

// Runs of the sum are added in double, so that a vocabulary's long tail is not rounded away.
template <class Exponent>
LOGITD_INLINE double sum_exponentials(const float* x, int n, float* out, Exponent exponent) {
  constexpr int kRun = 256;
  double total = 0;
  for (int first = 0; first < n; first += kRun) {
    Sum sum;
    for_vectors(lesser(kRun, n - first), [&](int i, int count) __attribute__((always_inline)) {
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
  constexpr int kRun = 256;
  constexpr float kTaylor[] = {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f};
  const Vec from_shift = splat(float(from_total)), to_shift = splat(float(to_total));
  const Vec shift = splat(float(to_total - from_total));
  double total = 0;
  for (int first = 0; first < n; first += kRun) {
    Sum sum;
    for_vectors(lesser(kRun, n - first), [&](int i, int count) __attribute__((always_inline)) {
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

// Powers are taken about the largest logprob, so that a flat row's variance is not cancelled away.
Moments moments(const float* logprobs, int n) {
  constexpr int kRun = 256;
  const float most = maximum(logprobs, n);
  const Vec origin = splat(most), weightless = splat(-100);  // as 0 x infinity is not a number
  double total = 0, gaps = 0, squares = 0;
  for (int first = 0; first < n; first += kRun) {
    Sum sum, gap_sum, square_sum;
    for_vectors(lesser(kRun, n - first), [&](int i, int count) __attribute__((always_inline)) {
      const Vec gap = larger(load_some(logprobs + first + i, count, -kInfinity) - origin, weightless);
      const Vec weight = exp_negative(gap), weighted = weight * gap;
      sum.add(weight, count);
      gap_sum.add(weighted, count);
      square_sum.add_product(weighted, gap, count);
    });
    total += sum_lanes(sum), gaps += sum_lanes(gap_sum), squares += sum_lanes(square_sum);
  }
  const double mean = gaps / total, entropy = -most - mean, variance = squares / total - mean * mean;
  return {entropy > 0 ? float(entropy) : 0, variance > 0 ? float(variance) : 0};
}

void subtract(const float* x, int n, double amount, float* out) {
  for (int i = 0; i < n; ++i) out[i] = float(double(x[i]) - amount);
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
