// Integer dot products, on each instruction set. Sums wrap around, and nothing saturates.
#pragma once

#include "../kernels/vec.h"

namespace logitd {
namespace {

// What a word holds: two signed halves, four bytes, or four bytes of at most six bits. Inputs are
// signed, and never -128. Small weights are unsigned, and bytes have `kByteBias` added.
enum class Dot { Halves, Bytes, SmallBytes };

LOGITD_INLINE Words splat_word(const void* from) {
  uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return each_word(word);
}

#if defined(LOGITD_BUILD_AVX512) || defined(LOGITD_BUILD_AVX2)
#include "dots_x86.h"
#elif defined(LOGITD_BUILD_NEON)
#include "dots_neon.h"
#else
#include "dots_portable.h"
#endif

// sums[r][c] += input(r) . weights(c). The shorter side of the tile stays in registers.
template <Dot Kind, int Rows, int Columns, class Input, class Weights>
LOGITD_INLINE void add_dots(Words (&sums)[Rows][Columns], Input input, Weights weights) {
  if constexpr (Rows < Columns) {
    Words inputs[Rows];
    LOGITD_UNROLL
    for (int r = 0; r < Rows; ++r) inputs[r] = splat_word(input(r));
    LOGITD_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Held<Kind> held(weights(c));
      LOGITD_UNROLL
      for (int r = 0; r < Rows; ++r) held.add_dot(sums[r][c], inputs[r]);
    }
  } else {
    Held<Kind> held[Columns];
    LOGITD_UNROLL
    for (int c = 0; c < Columns; ++c) held[c] = Held<Kind>(weights(c));
    LOGITD_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const Words word = splat_word(input(r));
      LOGITD_UNROLL
      for (int c = 0; c < Columns; ++c) held[c].add_dot(sums[r][c], word);
    }
  }
}

// Calls body(r, c) for each sum of a tile.
template <int Rows, int Columns, class Body>
LOGITD_INLINE void each_sum(Body body) {
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOGITD_UNROLL
    for (int c = 0; c < Columns; ++c) body(r, c);
  }
}

template <int Rows, int Columns>
LOGITD_INLINE void clear(Words (&sums)[Rows][Columns]) {
  each_sum<Rows, Columns>([&](int r, int c) LOGITD_LAMBDA { sums[r][c] = each_byte(0); });
}

}  // namespace
}  // namespace logitd
