// Matrix products on inputs that are rounded to bfloat16, in the order of `vdpbf16ps`: for each
// pair of inputs, a fused multiply-add with the odd one and then another with the even one.
#pragma once

#include "multiply_blocks.h"

namespace logitd {
namespace {

// To nearest even, with denormals flushed. The bfloat16 is the upper half of the result.
LOGITD_INLINE uint32_t round_to_bfloat16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  const uint32_t size = bits & 0x7fffffff, nearest = bits + 0x7fff + (bits >> 16 & 1);
  const uint32_t quiet = bits | 0x400000, zero = bits ^ size;
  return (size > 0x7f800000 ? quiet : size < 0x800000 ? zero : nearest) & 0xffff0000;
}

void round_row(const float* __restrict in, int depth, WeightFormat format, float* __restrict out) {
  const RoundedRow row(depth);
  for (int k = 0; k < depth; ++k) {
    const uint32_t bits = round_to_bfloat16(in[k]);
    std::memcpy(out + k, &bits, sizeof bits);
  }
  if (depth % 2) out[depth] = 0;
  for (int pair = 0; 2 * pair < depth; ++pair) {
    uint32_t even, odd;
    std::memcpy(&even, out + 2 * pair, sizeof even);
    std::memcpy(&odd, out + 2 * pair + 1, sizeof odd);
    odd |= even >> 16;
    std::memcpy(out + row.pairs + pair, &odd, sizeof odd);
  }
  if (!is_quantised(format) || !layout_of(format).has_minimums()) return;
  const int group = layout_of(format).group;
  for (int g = 0; g < depth / group; ++g) {
    float sums[4] = {};
    for (int k = g * group; k < (g + 1) * group; k += 4) {
      for (int i = 0; i < 4; ++i) sums[i] += out[k + i];
    }
    out[row.sums + g] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

template <Inputs How>
void multiply_pairs(Multiply job) {
  constexpr size_t step = kStepBytes<WeightFormat::BFloat16, How>;
  if (How == Inputs::NativePairs) job.in += RoundedRow(job.depth).pairs;
  job.depth = (job.depth + 1) / 2;
  const int chain_depth = equal_chains(job.depth, kLongestChain / 2);
  Tiling tiling(job, chain_depth, chain_depth * step, job.depth * step);
  tiling.chain_inputs = chain_depth * kStepInputs<How>;
  tiling.each_tile([&](int rows, int panels, bool long_turns) {
    if constexpr (kHasVectors) {
      multiply_abreast<WeightFormat::BFloat16, How>(rows, panels, tiling.tile, long_turns);
    } else {
      multiply_pairs_plainly(tiling.tile, rows, panels);
    }
  });
}

// Quantised weights. The inputs times a group's codes, less their zero, are one chain. Its sum
// times the scale is added to the total, and then the sum of the inputs times any minimum.
//
// Codes are taken 128 times too large, and scales as much too small. Every product is then a
// multiple of the least normal float, so no sum is denormal and there is nothing to flush.
constexpr float kCodeFactor = 128;

LOGITD_INLINE Affine whole_codes(const BlockLayout& layout) {
  return {splat(kCodeFactor), splat(-kCodeFactor * float(layout.code_zero))};
}

// What a tile needs beside its codes.
struct Scaling {
  const Groups* groups;     // of each panel
  int group;                // its size
  const float* input_sums;  // of the first row's groups, or null if there are no minimums

  template <int Rows, int Columns>
  LOGITD_INLINE void add(int index, size_t in_stride, const Vec (&sums)[Rows][Columns],
                         Vec (&totals)[Rows][Columns]) const {
    LOGITD_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Vec scale = of(index, c).scale * splat(1 / kCodeFactor);
      LOGITD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Vec total = fma(sums[r][c], scale, totals[r][c]);
        if (input_sums) {
          total = fma(splat(input_sums[r * in_stride + index]), of(index, c).minimum, total);
        }
        totals[r][c] = total;
      }
    }
  }

  LOGITD_INLINE const Affine& of(int index, int column) const {
    return groups[column / kPanelVectors].at(index)[column % kPanelVectors];
  }
};

// Writes a chain's codes as a panel of bfloat16 pairs.
void pair_codes(const BlockLayout& layout, const std::byte* slabs, int depth, std::byte* out) {
  const Affine whole = whole_codes(layout);
  with_codes(layout, [whole, slabs, depth, out](const auto codes) {
    for (int s = 0; s < depth / kSlab; ++s) {
      for (int v = 0; v < kPanelVectors; ++v) {
        std::byte* to = out + s * kSlab / 2 * kPlaneRowBytes + v * 4 * kLanes;
        LOGITD_UNROLL
        for (int q = 0; q < kSlab / 4; ++q) {
          const Words quad = codes.quad(slabs + s * codes.kSlabBytes, v, q);
          LOGITD_UNROLL
          for (int i = 0; i < 4; i += 2, to += kPlaneRowBytes) {
            store_bfloat16_pairs(to, whole.of(codes.code(quad, q, i)),
                                 whole.of(codes.code(quad, q, i + 1)));
          }
        }
      }
    }
  });
}

// On codes that `pair_codes` wrote. The sums fill the registers, so the totals are in memory.
template <Inputs How, int Rows, int Panels>
__attribute__((noinline)) void multiply_groups(const Tile& tile, const Scaling scaling,
                                               size_t ahead_step) {
  constexpr int kColumns = kPanelVectors * Panels;
  Vec totals[Rows][kColumns] = {};
  const float* in[Rows];
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) in[r] = tile.in + r * tile.in_stride;
  const std::byte *weights = tile.weights, *ahead = tile.ahead;
  ptrdiff_t k = 0;
  for (int g = 0; g < tile.depth / scaling.group; ++g) {
    Vec sums[Rows][kColumns] = {};
    const ptrdiff_t end = k + scaling.group / 2;
    do {
      asm("" : "+r"(k));
      LOGITD_UNROLL
      for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + p * tile.ahead_panel_bytes, 0, 2);
      ahead += ahead_step;
      LOGITD_UNROLL
      for (int i = 0; i < kLongTurn / 2; ++i, weights += kPlaneRowBytes) {
        add_step<WeightFormat::BFloat16, How>(sums, in, k + i, weights, 2 * kBlockChain * kPanel);
      }
    } while ((k += kLongTurn / 2) < end);
    scaling.add(g, tile.in_stride, sums, totals);
    asm volatile("" : "+m"(totals));
  }
  finish_tile(tile, totals);
}

// One row, on two panels' codes as they lie.
template <class Codes>
__attribute__((noinline)) void multiply_whole_codes(const Tile& tile, const Scaling scaling,
                                                    const Affine& whole, Codes codes) {
  constexpr int kColumns = 2 * kPanelVectors;
  Vec sums[1][kColumns] = {}, totals[1][kColumns] = {};
  const std::byte *slab = tile.weights, *ahead = tile.ahead;
  const float* in = tile.in;
  const size_t panel_bytes = tile.panel_bytes;
  const Vec factor = whole.scale;
  for (int s = 0, g = 0; s < tile.depth / kSlab; ++s) {
    LOGITD_UNROLL
    for (int q = 0; q < kSlab / 4; ++q) {
      Words quads[kColumns];
      load_quads(codes, slab, ahead, panel_bytes, q, quads);
      LOGITD_UNROLL
      for (int i = 0; i < 4 * kColumns; ++i) {
        const int k = i / kColumns ^ 1, c = i % kColumns;
        const Vec code = fma_from_memory(codes.code(quads[c], q, k), factor, &whole.minimum);
        add_product(sums[0][c], splat(in[4 * q + k]), code);
      }
      if (q + 1 == kSlab / 4 || (q + 1 == kGroupQuads && scaling.group == kSmallestGroup)) {
        scaling.add(g++, 0, sums, totals);
        LOGITD_UNROLL
        for (Vec& sum : sums[0]) sum = splat(0);
      }
    }
    slab += codes.kSlabBytes, in += kSlab, ahead += tile.ahead_step;
  }
  finish_tile(tile, totals);
}

// For the tile that `tiling` is aimed at.
Scaling scaling_of(const BlockLayout& layout, const Groups* groups, const Tiling& tiling) {
  const float* row = tiling.job.in + tiling.aimed.row * tiling.job.in_stride;
  const float* sums = row + RoundedRow(tiling.job.depth).sums;
  const int first = tiling.aimed.chain * kBlockChain / layout.group;
  return {groups, layout.group, layout.has_minimums() ? sums + first : nullptr};
}

// Returns how many of the job's panels it did.
[[maybe_unused]] int multiply_one_rounded_row(const BlockLayout& layout, Tiling& tiling) {
  const Affine whole = whole_codes(layout);
  return stream_codes<2>(layout, tiling, [&](const Groups* groups, auto codes) {
    multiply_whole_codes(tiling.tile, scaling_of(layout, groups, tiling), whole, codes);
  });
}

template <Inputs How>
void multiply_rounded_blocks(const Multiply& job) {
  const BlockLayout& layout = layout_of(job.format);
  Tiling tiling(job, kBlockChain, layout.bytes(kBlockChain), layout.bytes(job.depth));
  int done = 0;
  if constexpr (kHasVectors) {
    if (job.rows == 1) done = multiply_one_rounded_row(layout, tiling);
  }
  Groups groups[kTilePanels];
  alignas(64) std::byte paired[kTilePanels][2 * kBlockChain * kPanel];
  const auto prepare = [&](int i, const std::byte* chain, int depth) {
    pair_codes(layout, groups[i].read(layout, chain, depth), depth, paired[i]);
  };
  tiling.share_weights(done, prepare, [&](int rows, int panels, bool long_turns) {
    Tile& tile = tiling.tile;
    tile.weights = paired[0];
    if (How == Inputs::NativePairs) {
      tile.in += RoundedRow(job.depth).pairs - tiling.aimed.chain * kBlockChain / 2;
    }
    const Scaling scaling = scaling_of(layout, groups, tiling);
    const size_t ahead_step = tile.ahead_step * (long_turns ? 1 : kLongTurn / kShortTurn);
    with_constant<kTileRows>(rows, [&](auto height) {
      if (panels == 1) multiply_groups<How, height, 1>(tile, scaling, ahead_step);
      else multiply_groups<How, height, kTilePanels>(tile, scaling, ahead_step);
    });
  });
}

template <Inputs How>
void multiply_rounded(const Multiply& job) {
  if (job.format == WeightFormat::BFloat16) return multiply_pairs<How>(job);
  if (is_quantised(job.format)) return multiply_rounded_blocks<How>(job);
  multiply(job);  // these weights do not fit the instruction, so their order is the usual one
}

}  // namespace
}  // namespace logitd
