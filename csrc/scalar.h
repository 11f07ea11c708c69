// Double-precision functions from basic operations alone, so that every machine agrees.
#pragma once

#include <cfenv>
#include <cmath>

namespace logitd {

#ifndef __CUDACC_RTC__
// Rounds to nearest and keeps subnormals, whatever mode another library left this thread in.
class StandardArithmetic {
 public:
  StandardArithmetic() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardArithmetic() { std::fesetenv(&saved_); }
  StandardArithmetic(const StandardArithmetic&) = delete;

 private:
  std::fenv_t saved_;
};
#endif

// For positive x.
inline double logarithm(double x) {
  if (!std::isfinite(x)) return x;
  int exponent;
  double mantissa = std::frexp(x, &exponent);
  if (mantissa < 0.7071067811865476) mantissa *= 2, --exponent;
  const double s = (mantissa - 1) / (mantissa + 1);
  double series = 0;
  for (int n = 21; n >= 1; n -= 2) series = series * s * s + 1.0 / n;
  return exponent * 0.6931471805599453 + 2 * s * series;
}

inline double exponential(double x) {
  if (!(std::fabs(x) < 700)) return x < 0 ? 0 : x * HUGE_VAL;
  const double twos = std::floor(x * 1.4426950408889634 + 0.5);
  const double rest = x - twos * 0.6931471805599453;
  double series = 1;
  for (int n = 11; n >= 1; --n) series = 1 + series * rest * (1.0 / n);
  return std::ldexp(series, int(twos));
}

// The log of a set's probability. Its terms are summed about its own largest logprob, `most`, so
// that a mass too small for a float still has its log.
inline float log_mass_of(float most, double total) {
  if (most == -HUGE_VAL) return most;
  const double log = most + logarithm(total);
  return log < 0 ? float(log) : 0;
}

struct Turn {
  double cosine, sine;
};

// For 0 <= angle < 2^26, with an error far below that of a float.
inline Turn cosine_and_sine(double angle) {
  const long long quarters = (long long)(angle * 0.6366197723675814 + 0.5);
  const double r = (angle - quarters * 1.5707963109016418) - quarters * 1.5893254773528196e-8;
  const double r2 = r * r;
  double cosine = 1, sine = 1;
  for (int n = 14; n >= 2; n -= 2) {
    cosine = 1 - cosine * r2 * (1.0 / (n * (n - 1)));
    sine = 1 - sine * r2 * (1.0 / (n * (n + 1)));
  }
  sine *= r;
  switch (quarters & 3) {
    case 0: return {cosine, sine};
    case 1: return {-sine, cosine};
    case 2: return {-cosine, -sine};
    default: return {sine, -cosine};
  }
}

}  // namespace logitd
