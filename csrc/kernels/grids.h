// Looks a block's indices up in their grid, to give slabs of four-bit codes.
#pragma once

#include "codes.h"

namespace logitd {
namespace {

#ifdef LOGITD_BUILD_AVX512
// A tree of permutes. Each leaf covers 64 entries.
template <int Bits>
LOGITD_INLINE Words entries_at(const uint16_t* entries, Words indices) {
  if constexpr (Bits == 6) {
    return _mm512_permutex2var_epi16(_mm512_loadu_si512(entries), indices,
                                     _mm512_loadu_si512(entries + 32));
  } else {
    constexpr int kHalf = 1 << (Bits - 1);
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kHalf)),
                                   entries_at<Bits - 1>(entries, indices),
                                   entries_at<Bits - 1>(entries + kHalf, indices));
  }
}
#endif

class GridSlabs {
 public:
  // The slabs of the block whose codes begin here. Without a grid, they are those codes.
  LOGITD_INLINE const std::byte* of(const BlockLayout& layout, const std::byte* codes) {
    const Grid& grid = layout.grid;
    if (!grid.run) return codes;
    if (grid.run == 4) {
      if (grid.index_bits == 8) read<4, 8>(grid.entries, codes);
      else read<4, 9>(grid.entries, codes);
    } else {
      with_constant<4>(grid.index_bits - 7,
                       [&](auto more) { read<8, 7 + more>(grid.entries, codes); });
    }
    return slabs_;
  }

 private:
  template <int Run, int IndexBits>
  __attribute__((noinline)) void read(const uint16_t* entries, const std::byte* block) {
    constexpr Grid kGrid{Run, IndexBits};
    constexpr int kQuads = kGrid.runs() / 4, kHighBits = kGrid.high_bits();
    // Each word has two indices, and then their entries.
    Words pairs[2 * kQuads][kPanelVectors];
    const std::byte* high_plane = block + plane_bytes(kGrid.runs(), 8);
    const Words lower = each_word(0x00ff00ff), upper = each_word(0xff00ff00);
    for (int v = 0; v < kPanelVectors; ++v) {
      LOGITD_UNROLL
      for (int q = 0; q < kQuads; ++q) {
        const Words low = load_quad<8>(block, v, q);
        Words high = each_byte(0);
        if constexpr (kHighBits > 0) high = load_quad<kHighBits>(high_plane, v, q);
        if constexpr (kGrid.shares_top_bits()) high = high & each_byte(7);
        pairs[2 * q][v] = (low & lower) | (shift_left(high, 8) & upper);
        pairs[2 * q + 1][v] = (shift_left(low, -8) & lower) | (high & upper);
      }
    }
    look_up_pairs<IndexBits>(entries, pairs[0], 2 * kQuads * kPanelVectors);
    for (int v = 0; v < kPanelVectors; ++v) {
      for (int s = 0; s < Grid::kBlock / kSlab; ++s) {
        const Words tops = kGrid.shares_top_bits()
                               ? load_quad<4>(high_plane, v, s)
                               : load_quad<8>(block + kGrid.indices_bytes(), v, s);
        LOGITD_UNROLL
        for (int w = 0; w < 4; ++w) {
          const int word = 4 * s + w;
          const Words codes = Run == 4 ? two_quads(pairs[word][v])
                                       : eight_codes(pairs[word / 2][v], w % 2);
          const Words top = kGrid.shares_top_bits() ? shared_top_bit(tops, w)
                                                    : shift_left(tops, 3 - w) & each_byte(0x88);
          const Words whole = codes | top;
          std::memcpy(slabs_ + word * kPlaneRowBytes + 4 * v * kLanes, &whole, sizeof whole);
        }
      }
    }
  }

  template <int IndexBits>
  LOGITD_INLINE static void look_up_pairs(const uint16_t* entries, Words* pairs, int count) {
#ifdef LOGITD_BUILD_AVX512
    for (int i = 0; i < count; ++i) pairs[i] = entries_at<IndexBits>(entries, pairs[i]);
#else
    auto* halves = reinterpret_cast<std::byte*>(pairs);
    _Pragma("GCC unroll 8")
    for (int i = 0; i < count * 2 * kLanes; ++i) {
      uint16_t index;
      std::memcpy(&index, halves + 2 * i, 2);
      std::memcpy(halves + 2 * i, entries + index, 2);
    }
#endif
  }

  LOGITD_INLINE static Words two_quads(Words pair) {
    return (pair & each_word(0xf0f00f0f)) | (shift_left(pair, 12) & each_word(0x0f0f0000)) |
           (shift_left(pair, -12) & each_word(0x0000f0f0));
  }

  LOGITD_INLINE static Words eight_codes(Words pair, int which) {
    return (shift_left(pair, -16 * which) & each_word(0x00003333)) |
           (shift_left(pair, 14 - 16 * which) & each_word(0x33330000));
  }

  LOGITD_INLINE static Words shared_top_bit(Words quad, int which) {
    Words bits = shift_left(quad, -8 * byte_in_quad(which)) & each_word(8);
    LOGITD_UNROLL
    for (int shift = 4; shift < 32; shift *= 2) bits = bits | shift_left(bits, shift);
    return bits;
  }

  alignas(64) std::byte slabs_[plane_bytes(Grid::kBlock, 4)];
};

}  // namespace
}  // namespace logitd
