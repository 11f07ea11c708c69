// Takes the place of csrc/cuda/kernels/hardware.h, so that the kernels compile as plain C++.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "blocks.h"

#define __shared__ static
#define __syncthreads() stand_in::wait_for_block(__LINE__)
#define LOGITD_UNROLL_BY(turns)

#define LOGITD_KERNEL(Job)                                      \
  static const bool is_listed_##Job = stand_in::add_kernel(     \
      #Job, logitd::cuda::Job::kThreads, [](const void* job) {  \
        logitd::cuda::run(*static_cast<const logitd::cuda::Job*>(job)); \
      });

using stand_in::blockIdx;
using stand_in::threadIdx;

template <class To, class From>
To with_bits_of(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof from ? sizeof(To) : sizeof from);
  return to;
}

inline float __uint_as_float(uint32_t bits) { return with_bits_of<float>(bits); }
inline uint32_t __float_as_uint(float x) { return with_bits_of<uint32_t>(x); }

inline int atomicAdd(int* at, int amount) { return (*at += amount) - amount; }

template <class T>
T __shfl_sync(uint32_t mask, T value, int lane) {
  if (!(mask >> lane & 1)) stand_in::fail("a shuffle reads a lane outside its mask");
  return with_bits_of<T>(stand_in::exchange(mask, with_bits_of<stand_in::Offer>(value))[lane]);
}

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int step) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ step);
}

inline float half_to_float(uint16_t half) {
  const int exponent = half >> 10 & 31, fraction = half & 1023;
  float size = std::ldexp(float(fraction + (exponent ? 1024 : 0)), (exponent ? exponent : 1) - 25);
  if (exponent == 31) size = fraction ? NAN : INFINITY;
  return half >> 15 ? -size : size;
}

// mma.m16n8k32, with the fragments of the PTX manual. Lane 4g + t has, in each word, four inputs
// from 4t or from 16 + 4t on: of rows g and g + 8 of `a`, and of column g of `b`.
template <bool SignedA, bool SignedB>
void multiply_bytes(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const stand_in::Offer* all = stand_in::exchange(~0u, {{a[0], a[1], a[2], a[3], b[0], b[1]}});
  const auto dot = [](uint32_t left, uint32_t right) {
    uint32_t sum = 0;
    for (int i = 0; i < 4; ++i, left >>= 8, right >>= 8) {
      sum +=
          (SignedA ? int8_t(left) : int(left & 255)) * (SignedB ? int8_t(right) : int(right & 255));
    }
    return sum;
  };
  const int group = threadIdx.x % 32 / 4, own = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const int lower = i / 2, column = 2 * own + i % 2;
    uint32_t sum = sums[i];
    for (int t = 0; t < 4; ++t) {
      const uint32_t *row = all[4 * group + t].words, *other = all[4 * column + t].words + 4;
      sum += dot(row[lower], other[0]) + dot(row[2 + lower], other[1]);
    }
    sums[i] = int32_t(sum);
  }
}

using stand_in::commit_copies;
using stand_in::copy_async;

template <int Latest>
void wait_for_copies() {
  stand_in::finish_copies(Latest);
}
