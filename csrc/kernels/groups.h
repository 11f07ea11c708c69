// Turns the headers of formats.h into each group's scale and minimum.
#pragma once

#include "codes.h"

namespace logitd {
namespace {

constexpr int kSmallestGroup = 16;

// 2^(e - 128), as the product of two halves, since it can be subnormal.
LOGITD_INLINE Vec power_of_two(Vec e) {
  const Vec bias = splat(0x1p23f + 63), half = fma(e, splat(0.5f), bias);
  return low_bits_to_exponent(half) * low_bits_to_exponent(e - (half - bias) + bias);
}

// The groups of one chain of one panel. Headers need no template, as codes are read far more often.
class Groups {
 public:
  // For the codes as `Codes` gives them. Returns the chain's first slab.
  const std::byte* read_for_codes(const BlockLayout& layout, const std::byte* header, int depth) {
    const float unit = code_unit(layout);
    return read(layout, header, depth, unit, float(layout.middle_code()) / unit);
  }

  // Each scale is `unit` times the file's, and each minimum is moved by `shift` of those scales.
  __attribute__((noinline)) const std::byte* read(const BlockLayout layout, const std::byte* header,
                                                  int depth, float unit, float shift) {
    if (layout.factors >= BlockLayout::OneFloat) {
      return read_floats(layout, header, depth, unit, shift);
    }
    const int count = layout.block / layout.group;
    const size_t size = layout.header_bytes();
    const bool minimums = layout.has_minimums();
    if (layout.odd_unit) unit *= layout.odd_unit;
    const Vec first_unit = splat(count == 1 ? unit : unit * kByteUnit), shifts = splat(shift);
    for (int g = 0, k = 0; k < depth; k += layout.block, header += size, g += count) {
      LOGITD_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec first = first_unit * (layout.factors == BlockLayout::PowerOfTwo
                                            ? power_of_two(load_bytes(header + v * kLanes))
                                            : load_float16(header + v * 2 * kLanes));
        Vec second = minimums ? load_float16(header + 2 * (kPanel + v * kLanes)) : first;
        if (count == 1) {
          scales_[g][v] = first;
          if (minimums) minimums_[g][v] = fma(first, shifts, second);
          continue;
        }
        second = second * splat(kByteUnit);
        const std::byte* plane = header + layout.factors_bytes();
        for (int q = 0; q < count / 4; ++q) {
          const Words a = quad(layout, plane, v, q);
          const Words b = minimums ? quad(layout, plane + layout.scales_bytes(), v, q) : a;
          LOGITD_UNROLL
          for (int i = 0; i < 4; ++i) {
            const Vec scale = first * top_byte_as_float(a, byte_in_quad(i));
            scales_[g + 4 * q + i][v] = scale;
            if (!minimums) continue;
            const Vec minimum = second * top_byte_as_float(b, byte_in_quad(i));
            minimums_[g + 4 * q + i][v] = fma(scale, shifts, minimum);
          }
        }
      }
    }
    return header;
  }

  LOGITD_INLINE Vec scale(int group, int vector) const { return scales_[group][vector]; }
  // Only if the layout has them.
  LOGITD_INLINE Vec minimum(int group, int vector) const { return minimums_[group][vector]; }

 private:
  LOGITD_INLINE const std::byte* read_floats(const BlockLayout& layout, const std::byte* header,
                                             int depth, float unit, float shift) {
    const int count = layout.block / layout.group;
    const size_t size = layout.header_bytes();
    for (int g = 0, k = 0; k < depth; k += layout.block, header += size, g += count) {
      LOGITD_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        const Vec factor = floats_of(load_words(header + 4 * v * kLanes));
        const Vec scale = factor * splat(unit);
        const std::byte* rest = header + 4 * kPanel;
        if (layout.floats == BlockLayout::FloatScales) {
          const Words scales = load_quad<8>(rest, v, 0);
          LOGITD_UNROLL
          for (int i = 0; i < 4; ++i) scales_[g + i][v] = scale * small_float(scales, byte_in_quad(i));
          continue;
        }
        for (int i = 0; i < count; ++i) scales_[g + i][v] = scale;
        if (!layout.has_minimums()) continue;
        const Vec minimum = factor * (splat(shift * unit) - load_bytes(rest + v * kLanes));
        for (int i = 0; i < count; ++i) minimums_[g + i][v] = minimum;
      }
    }
    return header;
  }

  LOGITD_INLINE static Words quad(const BlockLayout& layout, const std::byte* plane, int v, int q) {
    if (layout.scale_bits == 8) return load_quad<8>(plane, v, q);
    const Words scales = load_quad<4>(plane, v, q);
    return layout.odd_unit ? shift_left(scales, 1) | each_byte(1) : scales;
  }

  Vec scales_[kBlockChain / kSmallestGroup][kPanelVectors];
  Vec minimums_[kBlockChain / kSmallestGroup][kPanelVectors];
};

}  // namespace
}  // namespace logitd
