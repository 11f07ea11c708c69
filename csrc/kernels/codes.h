// Takes the codes of formats.h out of their slabs.
//
// A code is read as the top of a signed word, which takes no subtraction and no shift back. So it
// comes out too large by a power of two, and `code_unit` is what the scales make up for that.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace logitd {
namespace {

constexpr float kByteUnit = 0x1p-24f;

constexpr float code_unit(const BlockLayout& layout) {
  if (layout.floats == BlockLayout::FloatCodes) return 1;
  return layout.levels ? kByteUnit : kByteUnit / float(1 << (8 - layout.code_bits()));
}

// One byte of each word, as an E4M3 float. Its bits make a bfloat16 that is 2^120 times too small,
// and two bytes share the steps to that.
LOGITD_INLINE Vec small_float(Words words, int byte) {
  const Words top = shift_left(words, byte % 2 ? 0 : 8);
  const Words pair =
      (top & each_word(0x80008000)) | (shift_left(top, -4) & each_word(0x07f007f0));
  return floats_of(byte < 2 ? shift_left(pair, 16) : pair & each_word(0xffff0000)) * splat(0x1p120f);
}

// A vector of outputs' quad from a plane, with each number moved to the bit `to` of its byte.
template <int Bits>
LOGITD_INLINE Words load_quad(const std::byte* plane, int vector, int quad, int to = 0) {
  const Words words = load_words(plane + quad * Bits / 8 * kPlaneRowBytes + vector * 4 * kLanes);
  if constexpr (Bits == 8) return words;
  return shift_left(words, to - quad * Bits % 8) & each_byte(((1 << Bits) - 1) << to);
}

template <int LowBits, int HighBits>
struct Codes {
  static constexpr int kBits = LowBits + HighBits;
  static constexpr size_t kLowBytes = plane_bytes(kSlab, LowBits);
  static constexpr size_t kSlabBytes = kLowBytes + plane_bytes(kSlab, HighBits);

  LOGITD_INLINE Words quad(const std::byte* slab, int vector, int index) const {
    Words codes = load_quad<LowBits>(slab, vector, index, 8 - kBits);
    if constexpr (HighBits > 0) {
      codes = codes | load_quad<HighBits>(slab + kLowBytes, vector, index, 8 - HighBits);
    }
    keep(codes);
    return codes;
  }

  // The i-th of the quad that has this index, and the bit where it begins.
  LOGITD_INLINE Vec code(Words quad, int /* index */, int i) const {
    return top_byte_as_float(quad, byte_in_quad(i));
  }
  static constexpr int place(int /* index */, int i) { return 8 * byte_in_quad(i) + 8 - kBits; }
};

struct FloatCodes : Codes<8, 0> {
  LOGITD_INLINE Vec code(Words quad, int /* index */, int i) const {
    return small_float(quad, byte_in_quad(i));
  }
};

#ifdef LOGITD_BUILD_AVX512
// A vector holds all sixteen levels, and a permute ignores the other bits, so nothing is masked.
// Either half of a word can be its index, so one shift serves a pair.
struct LookedUpCodes : Codes<4, 0> {
  explicit LookedUpCodes(const int8_t* table) : levels(load_levels(table)) {}

  LOGITD_INLINE Words quad(const std::byte* slab, int vector, int index) const {
    return load_quad<8>(slab, vector, index / 2);
  }
  LOGITD_INLINE Vec code(Words quad, int index, int i) const {
    const Words indices = shift_left(quad, -(place(index, i) % 16));
    return i % 2 ? permute_by_upper_halves(halves, indices) : permute(levels, indices);
  }
  static constexpr int place(int index, int i) { return 8 * byte_in_quad(i) + index % 2 * 4; }

  Vec levels;
  Words halves = upper_halves_twice(levels);
};

constexpr int8_t kOwnLevels[] = {0,    16,   32,  48,  64,  80,  96,  112,
                                 -128, -112, -96, -80, -64, -48, -32, -16};
LOGITD_INLINE LookedUpCodes four_bit_codes() { return LookedUpCodes(kOwnLevels); }
#else
struct LookedUpCodes : Codes<4, 0> {
  explicit LookedUpCodes(const int8_t* table) : levels(load_table(table)) {}

  LOGITD_INLINE Words quad(const std::byte* slab, int vector, int index) const {
    Words codes = look_up(levels, load_quad<4>(slab, vector, index));
    keep(codes);
    return codes;
  }

  Words levels;
};

LOGITD_INLINE Codes<4, 0> four_bit_codes() { return {}; }
#endif

template <class Body>
LOGITD_INLINE void with_codes(const BlockLayout& layout, Body body) {
  if (layout.levels) return body(LookedUpCodes(layout.levels));
  if (layout.floats == BlockLayout::FloatCodes) return body(FloatCodes());
  switch (layout.code_bits()) {
    case 2: return body(Codes<2, 0>());
    case 3: return body(Codes<2, 1>());
    case 4: return body(four_bit_codes());
    case 5: return body(Codes<4, 1>());
    case 6: return body(Codes<4, 2>());
    default: return body(Codes<8, 0>());
  }
}

#ifdef LOGITD_BUILD_AVX512
// Gives two codes as the bfloat16s in a word, for the processor's own instruction.
class CodePairs {
 public:
  explicit CodePairs(const BlockLayout& layout) {
    const int bits = layout.code_bits();
    for (int i = 0; i < 64; ++i) {
      const int8_t byte = layout.levels ? layout.levels[i % 16] : int8_t(i << (8 - bits));
      const float code = float(byte) / kByteUnit;
      uint32_t word;
      std::memcpy(&word, &code, sizeof word);
      bfloat16s_[i] = uint16_t(word >> 16);
    }
  }

  // The i-th of the quad and the next.
  template <class Codes>
  LOGITD_INLINE Vec pair(const Codes& codes, Words quad, int index, int i) const {
    if constexpr (Codes::kBits <= 6) {
      return look_up_halves<Codes::kBits>(bfloat16s_, shift_left(quad, -codes.place(index, i)));
    }
    return bfloat16_pairs(codes.code(quad, index, i), codes.code(quad, index, i + 1));
  }

 private:
  uint16_t bfloat16s_[64];  // by code, and repeated, so that the bits above one do not matter
};
#endif

}  // namespace
}  // namespace logitd
