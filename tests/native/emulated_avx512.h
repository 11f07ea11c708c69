// Stands in for <immintrin.h>, so that a processor with AVX2 runs the AVX-512 and VNNI builds.
#pragma once

#include <cmath>
#include <cstring>
#include <initializer_list>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

// What SIMDe 0.7 lacks. Masked lanes touch no memory, as on the processor.
namespace {
namespace emulated {

template <class Whole, class Half>
inline Whole join(Half low, Half high) {
  const Half halves[] = {low, high};
  Whole whole;
  std::memcpy(&whole, halves, sizeof whole);
  return whole;
}

inline __m512 cvtepi32_ps(__m512i x) {
  return join<__m512>(_mm256_cvtepi32_ps(_mm512_extracti64x4_epi64(x, 0)),
                      _mm256_cvtepi32_ps(_mm512_extracti64x4_epi64(x, 1)));
}

inline __m512i cvtepu8_epi32(__m128i x) {
  return join<__m512i>(_mm256_cvtepu8_epi32(x), _mm256_cvtepu8_epi32(_mm_srli_si128(x, 8)));
}

inline __m512 cvtph_ps(__m256i x) {
  return join<__m512>(_mm256_cvtph_ps(_mm256_extracti128_si256(x, 0)),
                      _mm256_cvtph_ps(_mm256_extracti128_si256(x, 1)));
}

inline __m512 mask_loadu_ps(__m512 others, __mmask16 mask, const float* from) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) others[i] = from[i];
  }
  return others;
}

inline void mask_storeu_ps(float* to, __mmask16 mask, __m512 x) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) to[i] = x[i];
  }
}

// From the pseudocode in Intel's manual. SIMDe's neither fuses nor flushes.
__attribute__((noinline)) __m512 vdpbf16ps(__m512 sums, __m512 a, __m512 b) {
  const auto widen = [](float pair, int index) {
    uint32_t bits;
    std::memcpy(&bits, &pair, 4);
    bits = bits >> 16 * index << 16;
    std::memcpy(&pair, &bits, 4);
    return pair;
  };
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | 0x8040);  // DAZ and FTZ
  for (int i = 0; i < 16; ++i) {
    volatile float sum = sums[i];
    for (int index : {1, 0}) sum = std::fma(widen(a[i], index), widen(b[i], index), sum);
    sums[i] = sum;
  }
  _mm_setcsr(mode);
  return sums;
}

// `vpdpwssd` or `vpdpbusd`, from the same manual. Neither saturates.
template <class Words>
__attribute__((noinline)) void add_dots(bool halves, Words& sums, Words a, Words b) {
  constexpr int kCount = sizeof(Words) / 4;
  uint32_t totals[kCount], first[kCount], second[kCount];
  std::memcpy(totals, &sums, sizeof sums);
  std::memcpy(first, &a, sizeof a), std::memcpy(second, &b, sizeof b);
  for (int i = 0; i < kCount; ++i) {
    for (int at = 0; at < 32; at += halves ? 16 : 8) {
      totals[i] += halves ? int16_t(first[i] >> at) * int16_t(second[i] >> at)
                          : uint8_t(first[i] >> at) * int8_t(second[i] >> at);
    }
  }
  std::memcpy(&sums, totals, sizeof sums);
}

}  // namespace emulated
}  // namespace

#undef _mm512_cvtepi32_ps
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_mask_loadu_ps
#undef _mm512_mask_storeu_ps
#define _mm512_cvtepi32_ps emulated::cvtepi32_ps
#define _mm512_cvtepu8_epi32 emulated::cvtepu8_epi32
#define _mm512_cvtph_ps emulated::cvtph_ps
#define _mm512_mask_loadu_ps emulated::mask_loadu_ps
#define _mm512_mask_storeu_ps emulated::mask_storeu_ps
