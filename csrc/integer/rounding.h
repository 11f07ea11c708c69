// Rounds a block of floats to integers and a scale. These are plain loops whose sums are of
// integers, so the compiler may use any vectors for them.
#pragma once

#include "../kernels/vec.h"
#include "kernels.h"

namespace logitd {
namespace {

// Adding it rounds to nearest even, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
// A block of smaller numbers counts as zeros, which keeps its scale and the inverse normal.
constexpr float kLeastLargest = 0x1p-100f;

template <class To, class From>
LOGITD_INLINE To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

LOGITD_INLINE int32_t rounded(float x) { return bit_cast<int32_t>(x + kRounder) - 0x4b400000; }

// Not a number if any is.
LOGITD_INLINE float largest_size(const float* x, int n) {
  int32_t most = 0;
  for (int i = 0; i < n; ++i) most = greater(most, bit_cast<int32_t>(x[i]) & 0x7fffffff);
  return bit_cast<float>(most);
}

// The largest code with which up to 1,024 numbers have a norm of at most 46,000 and their rounding.
// A product of two such blocks is below 2^31. The norm is bounded in integers, so it has no order.
LOGITD_INLINE float limit_by_norm(const float* x, int n, float largest) {
  const float factor = 1023 / largest;
  int32_t squares = 0;
  for (int i = 0; i < n; ++i) {
    const int32_t above = rounded(__builtin_fabsf(x[i]) * factor) + 1;
    squares += above * above;
  }
  const float limit = 46000 * 1023.f / __builtin_sqrtf(float(squares));
  return limit < 32767 ? limit : 32767;
}

// What sets a block's scale: its largest number, its norm too if codes have 16 bits, or the power
// of two that suits its largest.
enum class Limit { Largest, Norm, PowerOfTwo };

// Returns the scale. That of a block which is not finite, or reaches 2^100, is not a number, so
// that it shows in every result.
template <Limit By = Limit::Largest, class Code>
LOGITD_INLINE float round_block(const float* __restrict x, int n, Code* __restrict codes) {
  const float largest = largest_size(x, n);
  if (!(kLeastLargest <= largest && largest < 1 / kLeastLargest)) {
    std::memset(codes, 0, n * sizeof(Code));
    return largest < kLeastLargest ? 0 : __builtin_nanf("");
  }
  float limit = sizeof(Code) == 1 ? 127 : 32767;
  if (By == Limit::Norm && sizeof(Code) == 2) limit = limit_by_norm(x, n, largest);
  float scale = largest / limit, factor = limit / largest;
  if constexpr (By == Limit::PowerOfTwo) {
    const int32_t power = (bit_cast<int32_t>(largest * (1 / limit)) + 0x7fffff) & 0x7f800000;
    scale = bit_cast<float>(power), factor = bit_cast<float>(0x7f000000 - power);
  }
  for (int i = 0; i < n; ++i) codes[i] = Code(rounded(x[i] * factor));
  return scale;
}

// The signs of a bent function, whose transform is flat. So the rotation spreads a part that all
// inputs share, as it does an outlier.
struct Signs {
  constexpr Signs() {
    for (int i = 0; i < kIntegerBlock; ++i) of[i] = __builtin_parity(i & i >> 1 & 0x55) ? -1 : 1;
  }
  float of[kIntegerBlock] = {};
};
constexpr Signs kSigns;

// The size of the transforms of a block of whole slabs.
constexpr int rotation_size(int n) { return n & -n; }

// Neighbours' sums and then their differences, log2(Size) times: Hadamard's transform.
template <int Size, int Left = Size>
LOGITD_INLINE void transform(float* __restrict x, float* __restrict other) {
  for (int i = 0; i < Size / 2; ++i) {
    other[i] = x[2 * i] + x[2 * i + 1];
    other[Size / 2 + i] = x[2 * i] - x[2 * i + 1];
  }
  if constexpr (Left > 2) transform<Size, Left / 2>(other, x);
  else if constexpr (Size & 0xaaaa) std::memcpy(x, other, Size * sizeof(float));
}

// Doing it twice multiplies by `rotation_size(n)`.
template <int Size = kIntegerBlock>
void hadamard(float* x, int n) {
  if constexpr (Size > kSlab) {
    if (n % Size) return hadamard<Size / 2>(x, n);
  }
  alignas(64) float other[Size];
  for (int first = 0; first < n; first += Size) transform<Size>(x + first, other);
}

// A block of weights or of inputs, where both are rounded here. `n` numbers are padded to whole
// slabs. Eight bits need the rotation, or one outlier would leave the rest few of them.
template <class Code>
LOGITD_INLINE float round_padded(const float* x, int n, Code* codes) {
  alignas(64) float block[kIntegerBlock];
  const int padded = int(round_up(n, kSlab));
  for (int i = 0; i < n; ++i) block[i] = sizeof(Code) == 1 ? x[i] * kSigns.of[i] : x[i];
  for (int i = n; i < padded; ++i) block[i] = 0;
  if (sizeof(Code) == 1) hadamard(block, padded);
  return round_block<Limit::Norm>(block, padded, codes);
}

// Calls body(code) with a value of the codes' type.
template <class Body>
LOGITD_INLINE void with_code(Dtype products, Body body) {
  if (products == Dtype::Int8) body(int8_t());
  else body(int16_t());
}

}  // namespace
}  // namespace logitd
