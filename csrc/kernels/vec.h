// Eight floats, on each instruction set. Every operation is exactly rounded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(LOGITD_BUILD_AVX2)
#include <immintrin.h>
#elif defined(LOGITD_BUILD_NEON)
#include <arm_neon.h>
#endif

#define LOGITD_INLINE inline __attribute__((always_inline))
#define LOGITD_UNROLL _Pragma("GCC unroll 16")

// Internal linkage keeps the linker from sharing one build's code with another.
namespace logitd {
namespace {

constexpr int kLanes = 8;
constexpr float kInfinity = __builtin_inff();

// The portable build is spared the longest unrolling, which would only slow the compiler.
#ifdef LOGITD_BUILD_PORTABLE
constexpr bool kHasVectors = false;
#define LOGITD_UNROLL_VECTORS _Pragma("GCC unroll 1")
#else
constexpr bool kHasVectors = true;
#define LOGITD_UNROLL_VECTORS LOGITD_UNROLL
#endif

#if defined(LOGITD_BUILD_AVX2)
#include "vec_avx2.h"
#elif defined(LOGITD_BUILD_NEON)
#include "vec_neon.h"
#else
#include "vec_portable.h"
#endif

LOGITD_INLINE int lesser(int a, int b) { return a < b ? a : b; }
LOGITD_INLINE int greater(int a, int b) { return a > b ? a : b; }

LOGITD_INLINE Vec load_some(const float* from, int count, float filler) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : filler;
  return load(lanes);
}

LOGITD_INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Calls body(i, count) for each vector's worth of [0, n). Only the last count is not a constant.
template <class Body>
LOGITD_INLINE void for_vectors(int n, Body body) {
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

LOGITD_INLINE float sum_lanes(Vec v) {
  float x[kLanes];
  store(x, v);
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

}  // namespace
}  // namespace logitd
