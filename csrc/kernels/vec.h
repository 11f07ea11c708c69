// A register of floats, on each instruction set. Every operation is exactly rounded.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "formats.h"

#if defined(LOGITD_EMULATED)
#include LOGITD_EMULATED
#elif defined(LOGITD_BUILD_AVX512) || defined(LOGITD_BUILD_AVX2)
// GCC 12 warns of the undefined vectors in its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(LOGITD_BUILD_NEON)
#include <arm_neon.h>
#endif

#define LOGITD_INLINE inline __attribute__((always_inline))
#define LOGITD_LAMBDA __attribute__((always_inline))
#ifdef __CUDACC_RTC__
#define LOGITD_UNROLL _Pragma("unroll")
// Without real vectors, unrolling would only slow the compiler.
#elif defined(LOGITD_BUILD_PORTABLE) || defined(LOGITD_EMULATED) || defined(LOGITD_BUILD_CUDA)
#define LOGITD_UNROLL _Pragma("GCC unroll 1")
#else
#define LOGITD_UNROLL _Pragma("GCC unroll 32")
#endif

// Internal linkage keeps the linker from sharing one build's code with another.
namespace logitd {
namespace {

// A build's own sizes. None of them changes a result.
#ifdef LOGITD_BUILD_AVX512
constexpr int kLanes = 16, kRegisters = 32;
constexpr int kTileRows = 6, kTilePanels = 4;  // the sums that a product keeps in registers
constexpr int kCodeRows = 6;                   // the most that take quantised weights as they lie
#else
constexpr int kLanes = 8, kRegisters = 16;
constexpr int kTileRows = 6, kTilePanels = 1;
constexpr int kCodeRows = 4;
#endif
// The AVX-512 build has a variant for AMD's processors, which also needs AVX-512 BF16.
enum class Maker { Any, Amd };

constexpr int kPanelVectors = kPanel / kLanes;

// The lanes of a sum along a row, in every build. Changing it changes the numerics.
constexpr int kSumLanes = 8;
constexpr float kInfinity = __builtin_inff();

#ifdef LOGITD_BUILD_PORTABLE
constexpr bool kHasVectors = false;
#else
constexpr bool kHasVectors = true;
#endif

#if defined(LOGITD_BUILD_AVX512)
#include "vec_avx512.h"
#elif defined(LOGITD_BUILD_AVX2)
#include "vec_avx2.h"
#elif defined(LOGITD_BUILD_NEON)
#include "vec_neon.h"
#elif defined(LOGITD_BUILD_CUDA)
#include "vec_cuda.h"
#else
#include "vec_portable.h"
#endif
#if !defined(LOGITD_BUILD_AVX512) && !defined(LOGITD_BUILD_CUDA)
#include "vec_narrow.h"
#endif

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }

// Calls body(i, count) for each vector's worth of [0, n). Only the last count is not a constant.
template <class Body>
LOGITD_INLINE void for_vectors(int n, Body body) {
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, kLanes);
  if (i < n) body(i, n - i);
}

// Calls body(n) with an `n` from 1 to `Most` as a constant.
template <int Most, class Body>
LOGITD_INLINE void with_constant(int n, Body body) {
  if (n == Most) return body(std::integral_constant<int, Most>());
  if constexpr (Most > 1) with_constant<Most - 1>(n, body);
}

LOGITD_INLINE float first_lane(Vec v) {
  float first;
  std::memcpy(&first, &v, sizeof first);
  return first;
}

LOGITD_INLINE float sum_lanes(const Sum& sum) {
  float x[kSumLanes];
  sum.write(x);
  return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

}  // namespace
}  // namespace logitd
