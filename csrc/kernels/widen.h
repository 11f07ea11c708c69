// Turns the block layouts of formats.h into floats, exactly.
#pragma once

#include "kernels.h"
#include "vec.h"

namespace logitd {
namespace {

constexpr int kSmallestGroup = 16, kGroupQuads = kSmallestGroup / 4;

// A vector of outputs' quad from a plane, with each number moved to the bit `to` of its byte.
template <int Bits>
LOGITD_INLINE Words load_quad(const std::byte* plane, int vector, int quad, int to = 0) {
  const Words words = load_words(plane + quad * Bits / 8 * kPlaneRowBytes + vector * 4 * kLanes);
  if constexpr (Bits == 8) return words;
  return shift_left(words, to - quad * Bits % 8) & each_byte(((1 << Bits) - 1) << to);
}

// Reads a layout's codes. Its headers need no template, as they are read far less often.
template <int LowBits, int HighBits>
struct Codes {
  static constexpr size_t kLowBytes = plane_bytes(kSlab, LowBits);
  static constexpr size_t kSlabBytes = kLowBytes + plane_bytes(kSlab, HighBits);

  LOGITD_INLINE Words quad(const std::byte* slab, int vector, int index) const {
    Words codes = load_quad<LowBits>(slab, vector, index);
    if constexpr (HighBits > 0) {
      codes = codes | load_quad<HighBits>(slab + kLowBytes, vector, index, LowBits);
    }
    keep(codes);
    return codes;
  }

  // The i-th of the quad that has this index.
  LOGITD_INLINE Vec code(Words quad, int /* index */, int i) const {
    return byte_as_float(quad, i);
  }
};

#ifdef LOGITD_BUILD_AVX512
// A vector holds all sixteen levels, and a permute ignores the other bits, so nothing is masked.
struct LookedUpCodes : Codes<4, 0> {
  explicit LookedUpCodes(const uint8_t* table)
      : levels(load_bytes(reinterpret_cast<const std::byte*>(table))) {}

  LOGITD_INLINE Words quad(const std::byte* slab, int vector, int index) const {
    return load_quad<8>(slab, vector, index / 2);
  }
  LOGITD_INLINE Vec code(Words quad, int index, int i) const {
    return permute(levels, shift_left(quad, -8 * i - index % 2 * 4));
  }

  Vec levels;
};

constexpr uint8_t kOwnLevels[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
LOGITD_INLINE LookedUpCodes four_bit_codes() { return LookedUpCodes(kOwnLevels); }
#else
struct LookedUpCodes : Codes<4, 0> {
  explicit LookedUpCodes(const uint8_t* table) : levels(load_table(table)) {}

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
  switch (layout.low_bits + layout.high_bits) {
    case 2: return body(Codes<2, 0>());
    case 3: return body(Codes<2, 1>());
    case 4: return body(four_bit_codes());
    case 5: return body(Codes<4, 1>());
    case 6: return body(Codes<4, 2>());
    default: return body(Codes<8, 0>());
  }
}

// What the codes of one group stand for, in a vector of outputs.
struct Affine {
  Vec scale, minimum;

  LOGITD_INLINE Vec of(Vec code) const { return fma(code, scale, minimum); }
};

// 2^(e - 128), as the product of two halves, since it can be subnormal.
LOGITD_INLINE Vec power_of_two(Vec e) {
  const Vec bias = splat(0x1p23f + 63), half = fma(e, splat(0.5f), bias);
  return low_bits_to_exponent(half) * low_bits_to_exponent(e - (half - bias) + bias);
}

// The headers of one chain of one panel, widened.
class Groups {
 public:
  // Returns the chain's first slab.
  __attribute__((noinline)) const std::byte* read(const BlockLayout layout, const std::byte* header,
                                                  int depth) {
    const int count = layout.block / layout.group;
    const size_t size = layout.header_bytes();
    const bool minimums = layout.has_minimums();
    auto* groups = groups_;
    for (int k = 0; k < depth; k += layout.block, header += size, groups += count) {
      LOGITD_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec factor = layout.factors == BlockLayout::PowerOfTwo
                               ? power_of_two(load_bytes(header + v * kLanes))
                               : load_float16(header + v * 2 * kLanes);
        const Vec second = minimums ? load_float16(header + 2 * (kPanel + v * kLanes))
                                    : splat(float(-layout.code_zero));
        if (count == 1) {
          groups[0][v].scale = factor;
          groups[0][v].minimum = minimums ? second : second * factor;
          continue;
        }
        const Affine integers{factor, factor * splat(float(-layout.scale_zero))};
        const std::byte* plane = header + layout.factors_bytes();
        for (int q = 0; q < count / 4; ++q) {
          const Words a = quad(layout, plane, v, q);
          const Words b = minimums ? quad(layout, plane + layout.scales_bytes(), v, q) : a;
          LOGITD_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Vec scale = integers.of(byte_as_float(a, i));
            groups[4 * q + i][v].scale = scale;
            groups[4 * q + i][v].minimum = second * (minimums ? byte_as_float(b, i) : scale);
          }
        }
      }
    }
    per_slab_ = kSlab / layout.group;
    return header;
  }

  // A group, for each vector of the panel.
  LOGITD_INLINE const Affine* at(int group) const { return groups_[group]; }

  // The group of a slab's quad, for each vector of the panel.
  LOGITD_INLINE const Affine* at(int slab, int quad) const {
    return groups_[slab * per_slab_ + (quad < kGroupQuads ? 0 : per_slab_ - 1)];
  }

 private:
  LOGITD_INLINE static Words quad(const BlockLayout& layout, const std::byte* plane, int v, int q) {
    return layout.scale_bits == 4 ? load_quad<4>(plane, v, q) : load_quad<8>(plane, v, q);
  }

  Affine groups_[kBlockChain / kSmallestGroup][kPanelVectors];
  int per_slab_;
};

// Writes a chain as a panel of float32.
void widen_chain(const BlockLayout& layout, const std::byte* from, int depth, float* out) {
  Groups groups;
  const std::byte* const slabs = groups.read(layout, from, depth);
  with_codes(layout, [&groups, slabs, depth, out](const auto codes) {
    for (int s = 0; s < depth / kSlab; ++s) {
      LOGITD_UNROLL
      for (int part = 0; part < 2 * kPanelVectors; ++part) {
        const int v = part % kPanelVectors, first = part / kPanelVectors * kGroupQuads;
        const Affine group{groups.at(s, first)[v].scale, groups.at(s, first)[v].minimum};
        LOGITD_UNROLL
        for (int q = first; q < first + kGroupQuads; ++q) {
          const Words quad = codes.quad(slabs + s * codes.kSlabBytes, v, q);
          float* to = out + size_t(s) * kSlab * kPanel + 4 * q * kPanel + v * kLanes;
          LOGITD_UNROLL
          for (int i = 0; i < 4; ++i) store(to + i * kPanel, group.of(codes.code(quad, q, i)));
        }
      }
    }
  });
}

}  // namespace
}  // namespace logitd
