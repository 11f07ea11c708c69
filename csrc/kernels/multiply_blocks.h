// Matrix products on quantised weights. Each weight is widened exactly and then used as a float,
// so widening in registers, for a few rows, and into cache, for many, give the same bits.
#pragma once

#include "multiply.h"
#include "widen.h"

namespace logitd {
namespace {

// A quad of each column of a tile, from one slab.
template <class Codes, int Columns>
LOGITD_INLINE void load_quads(const Codes& codes, const std::byte* slab, const std::byte* ahead,
                              size_t panel_bytes, int quad, Words (&quads)[Columns]) {
  LOGITD_UNROLL
  for (int c = 0; c < Columns; ++c) {
    const int p = c / kPanelVectors, v = c % kPanelVectors;
    // A slab's share of the headers is about one more cache line.
    const size_t line = 64 * (kPanelVectors * quad + v);
    if (line <= codes.kSlabBytes) __builtin_prefetch(ahead + p * panel_bytes + line, 0, 2);
    quads[c] = codes.quad(slab + p * panel_bytes, v, quad);
  }
}

template <int Rows, int Panels, class Codes>
__attribute__((noinline)) void multiply_codes(const Tile& tile, const Groups* groups,
                                              Codes codes) {
  constexpr int kColumns = kPanelVectors * Panels;
  Vec sums[Rows][kColumns] = {};
  const std::byte *slab = tile.weights, *ahead = tile.ahead;
  const float* in = tile.in;
  const size_t panel_bytes = tile.panel_bytes, in_stride = tile.in_stride;
  for (int s = 0; s < tile.depth / kSlab; ++s) {
    // The scales stay in registers. The minimums would not fit beside them.
    Vec scales[kColumns];
    const Vec* minimums[kColumns];
    LOGITD_UNROLL
    for (int q = 0; q < kSlab / 4; ++q) {
      LOGITD_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const Affine& group = groups[c / kPanelVectors].at(s, q)[c % kPanelVectors];
        if (q % kGroupQuads == 0) scales[c] = group.scale, minimums[c] = &group.minimum;
      }
      Words quads[kColumns];
      load_quads(codes, slab, ahead, panel_bytes, q, quads);
      LOGITD_UNROLL
      for (int i = 0; i < 4 * kColumns; ++i) {
        const int k = i / kColumns, c = i % kColumns;
        const Vec weights =
            fma_from_memory(codes.code(quads[c], q, k), scales[c], minimums[c]);
        LOGITD_UNROLL
        for (int r = 0; r < Rows; ++r) {
          add_product(sums[r][c], splat(in[r * in_stride + 4 * q + k]), weights);
        }
      }
    }
    slab += codes.kSlabBytes, in += kSlab, ahead += tile.ahead_step;
  }
  finish_tile(tile, sums);
}

// Calls run(groups, codes) for each chain of each `Panels` panels. Returns how many panels it did.
template <int Panels, class Run>
int stream_codes(const BlockLayout& layout, Tiling& tiling, Run run) {
  constexpr size_t kStreamAhead = 2048;
  const int panels = tiling.job.panels / Panels * Panels;
  Groups groups[Panels];
  Tile& tile = tiling.tile;
  tile.ahead_step = tiling.chain_bytes / (kBlockChain / kSlab);
  for (int panel = 0; panel < panels; panel += Panels) {
    for (int chain = 0; chain < tiling.chains; ++chain) {
      tiling.aim(panel, chain, 0);
      tile.ahead = tile.weights + kStreamAhead;
      for (int p = 1; p < Panels; ++p) {
        groups[p].read(layout, tiling.weights(panel + p, chain), tile.depth);
      }
      tile.weights = groups[0].read(layout, tile.weights, tile.depth);
      with_codes(layout, [&](auto codes) { run(groups, codes); });
    }
  }
  return panels;
}

void multiply_blocks(const Multiply& job) {
  const BlockLayout& layout = layout_of(job.format);
  Tiling tiling(job, kBlockChain, layout.bytes(kBlockChain), layout.bytes(job.depth));
  int done = 0;
  if constexpr (kHasVectors) {
    with_constant<kCodeRows>(job.rows, [&](auto rows) {
      // Two vectors of weights at once, and four for one row, hide the latency of adding. Wide
      // vectors take longer to widen, so that two do.
      constexpr int kRows = rows, kPanels = kRows == 1 ? 2 : 2 / kPanelVectors;
      done = stream_codes<kPanels>(layout, tiling, [&](const Groups* groups, auto codes) {
        multiply_codes<kRows, kPanels>(tiling.tile, groups, codes);
      });
    });
  }
  alignas(64) float widened[kTilePanels][kBlockChain * kPanel];
  const auto prepare = [&](int i, const std::byte* chain, int depth) {
    widen_chain(layout, chain, depth, widened[i]);
  };
  tiling.share_weights(done, prepare, [&](int rows, int panels, bool long_turns) {
    tiling.tile.weights = reinterpret_cast<const std::byte*>(widened);
    tiling.tile.panel_bytes = sizeof *widened;
    multiply_abreast<WeightFormat::Float32>(rows, panels, tiling.tile, long_turns);
  });
}

void multiply(const Multiply& job) {
  switch (job.format) {
    case WeightFormat::Float32: return multiply_as<WeightFormat::Float32>(job);
    case WeightFormat::Float16: return multiply_as<WeightFormat::Float16>(job);
    case WeightFormat::BFloat16: return multiply_as<WeightFormat::BFloat16>(job);
    default: return multiply_blocks(job);
  }
}

void widen_blocks(const std::byte* panel, const BlockLayout& layout, int lane, int depth,
                  float* out) {
  float widened[kBlockChain * kPanel];
  for (int first = 0; first < depth; first += kBlockChain) {
    const int chain = lesser(kBlockChain, depth - first);
    widen_chain(layout, panel + layout.bytes(first), chain, widened);
    for (int k = 0; k < chain; ++k) out[first + k] = widened[k * kPanel + lane];
  }
}

void widen_row(const std::byte* panel, WeightFormat format, int lane, int depth, float* out) {
  switch (format) {
    case WeightFormat::Float32: return widen_as<WeightFormat::Float32>(panel, lane, depth, out);
    case WeightFormat::Float16: return widen_as<WeightFormat::Float16>(panel, lane, depth, out);
    case WeightFormat::BFloat16: return widen_as<WeightFormat::BFloat16>(panel, lane, depth, out);
    default: return widen_blocks(panel, layout_of(format), lane, depth, out);
  }
}

}  // namespace
}  // namespace logitd
