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

// The greatest of these is that of the largest size, or of what is not a number.
LOGITD_INLINE int32_t size_bits(float x) { return bit_cast<int32_t>(x) & 0x7fffffff; }

// A block's norm is bounded by a sum of these integers, so that it has no order.
struct Squares {
  LOGITD_INLINE explicit Squares(float largest) : factor(1023 / largest) {}

  LOGITD_INLINE int32_t operator()(float x) const {
    const int32_t above = rounded(__builtin_fabsf(x) * factor) + 1;
    return above * above;
  }

  const float factor;
};

// The largest code with which up to 1,024 numbers have a norm of at most 46,000 and their rounding.
// A product of two such blocks is below 2^31.
LOGITD_INLINE float limit_by_norm(int32_t squares) {
  const float limit = 46000 * 1023.f / __builtin_sqrtf(float(squares));
  return limit < 32767 ? limit : 32767;
}

// What sets a block's scale: its largest number, its norm too if codes have 16 bits, or the power
// of two that suits its largest.
enum class Limit { Largest, Norm, PowerOfTwo };

// A code is `rounded(x * factor)`, or 0 where the factor is.
struct Rounding {
  float scale, factor;
};

// sum(squares) adds up a `Squares` over the block. The scale of a block which is not finite, or
// reaches 2^100, is not a number, so that it shows in every result.
template <Limit By, class Code, class SumOf>
LOGITD_INLINE Rounding rounding_for(float largest, SumOf sum) {
  if (!(kLeastLargest <= largest && largest < 1 / kLeastLargest)) {
    return {largest < kLeastLargest ? 0 : __builtin_nanf(""), 0};
  }
  float limit = sizeof(Code) == 1 ? 127 : 32767;
  if (By == Limit::Norm && sizeof(Code) == 2) limit = limit_by_norm(sum(Squares(largest)));
  if (By != Limit::PowerOfTwo) return {largest / limit, limit / largest};
  const int32_t power = (bit_cast<int32_t>(largest * (1 / limit)) + 0x7fffff) & 0x7f800000;
  return {bit_cast<float>(power), bit_cast<float>(0x7f000000 - power)};
}

// Returns the scale.
template <Limit By = Limit::Largest, class Code>
LOGITD_INLINE float round_block(const float* __restrict x, int n, Code* __restrict codes) {
  int32_t most = 0;
  for (int i = 0; i < n; ++i) most = greater(most, size_bits(x[i]));
  const Rounding rounding =
      rounding_for<By, Code>(bit_cast<float>(most), [=](Squares square) LOGITD_LAMBDA {
        int32_t sum = 0;
        for (int i = 0; i < n; ++i) sum += square(x[i]);
        return sum;
      });
  if (rounding.factor == 0) std::memset(codes, 0, n * sizeof(Code));
  else for (int i = 0; i < n; ++i) codes[i] = Code(rounded(x[i] * rounding.factor));
  return rounding.scale;
}

// The signs of a bent function, whose transform is flat. So the rotation spreads a part that all
// inputs share, as it does an outlier.
constexpr float sign_of(int input) {
  const int pairs = input & input >> 1;
  return (pairs ^ pairs >> 2 ^ pairs >> 4 ^ pairs >> 6) & 1 ? -1 : 1;
}

struct Signs {
  constexpr Signs() {
    for (int i = 0; i < kIntegerBlock; ++i) of[i] = sign_of(i);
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
