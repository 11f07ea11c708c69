// Products with weights that stay in blocks, and are widened to floats just before they are used.
// They have the bits of a product with those floats, whose chains end anywhere within a block.
#pragma once

#include "grids.h"
#include "groups.h"
#include "multiply.h"

namespace logitd {
namespace {

// The codes and scales of some slabs of one panel.
class Widener {
 public:
  // Goes to the inputs from `first` on, which is a multiple of `Grid::kBlock`.
  void read(const BlockLayout& layout, const std::byte* panel, int first, int depth) {
    const auto [header, codes] = layout.place_of(first, depth);
    groups_.read_for_codes(layout, panel + header, lesser(Grid::kBlock, depth - first));
    slabs_ = looked_up_.of(layout, panel + codes);
    halves_ = layout.group < kSlab;
  }

  LOGITD_INLINE const std::byte* codes(int slab) const {
    return slabs_ + slab * LookedUpCodes::kSlabBytes;
  }
  LOGITD_INLINE Vec scale(int slab, int quad, int vector) const {
    return groups_.scale((slab << halves_) + (quad / 4 & halves_), vector);
  }

 private:
  GridSlabs looked_up_;
  Groups groups_;
  const std::byte* slabs_;
  bool halves_;  // a slab has two groups
};

// Calls body(input, vector, weights) in the order of a slab's inputs, for some panels side by side.
template <int Panels, class Body>
LOGITD_INLINE void widen_slab(const LookedUpCodes& codes, const Widener* panels, int slab,
                              Body body) {
  constexpr int kColumns = Panels * kPanelVectors;
  Vec scales[kColumns];
  const std::byte* from[Panels];
  LOGITD_UNROLL
  for (int p = 0; p < Panels; ++p) from[p] = panels[p].codes(slab);
  LOGITD_UNROLL
  for (int q = 0; q < kSlab / 4; ++q) {
    Words quads[kColumns];
    LOGITD_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const int p = c / kPanelVectors, v = c % kPanelVectors;
      if (q % 4 == 0) scales[c] = panels[p].scale(slab, q, v);
      quads[c] = codes.quad(from[p], v, q);
    }
    LOGITD_UNROLL
    for (int i = 0; i < 4 * kColumns; ++i) {
      const int step = i / kColumns, c = i % kColumns;
      body(4 * q + step, c, codes.code(quads[c], q, step) * scales[c]);
    }
  }
}

void store_slab(const LookedUpCodes& codes, const Widener& panel, int slab, float* out) {
  widen_slab<1>(codes, &panel, slab, [out](int input, int vector, Vec weights) {
    store(out + input * kPanel + vector * kLanes, weights);
  });
}

// A few rows keep their sums in registers while the panels pass by.
template <int Rows, int Panels>
__attribute__((noinline)) void stream_widened(const BlockLayout& layout, Tiling& tiling,
                                              int panel) {
  const Multiply& job = tiling.job;
  const LookedUpCodes codes(layout.levels);
  Widener wideners[Panels];
  alignas(64) float slab[Panels][kSlab * kPanel];
  Vec sums[Rows][Panels * kPanelVectors] = {};
  const float* in[Rows];
  for (int r = 0; r < Rows; ++r) in[r] = job.in + r * job.in_stride;
  const int slab_bytes = int(layout.bytes(Grid::kBlock)) / (Grid::kBlock / kSlab);
  for (int k = 0, chain = 0, end = tiling.depth(0); k < job.depth;) {
    for (int p = 0; p < Panels; ++p) {
      const std::byte* weights = tiling.weights(panel + p, 0);
      if (k % Grid::kBlock == 0) wideners[p].read(layout, weights, k, job.depth);
      const std::byte* ahead = weights + k / kSlab * slab_bytes + kStreamAhead;
      for (int at = 0; at < slab_bytes; at += 64) __builtin_prefetch(ahead + at, 0, 2);
    }
    const int index = k % Grid::kBlock / kSlab;
    if (k + kSlab < end) {
      widen_slab<Panels>(codes, wideners, index, [&](int input, int c, Vec weights) LOGITD_LAMBDA {
        LOGITD_UNROLL
        for (int r = 0; r < Rows; ++r) add_product(sums[r][c], in[r] + k + input, weights);
      });
      k += kSlab;
      continue;
    }
    // A chain ends in this slab.
    for (int p = 0; p < Panels; ++p) store_slab(codes, wideners[p], index, slab[p]);
    const auto* from = reinterpret_cast<const std::byte*>(slab);
    for (const int slab_end = k + kSlab; k < slab_end;) {
      for (const int stop = lesser(end, slab_end); k < stop; ++k, from += kPlaneRowBytes) {
        add_step<WeightFormat::Float32, Inputs::Floats>(sums, in, k, from, sizeof slab[0]);
      }
      if (k < end) break;
      tiling.aim(panel, chain, 0);
      finish_tile(tiling.tile, sums);
      LOGITD_UNROLL
      for (int i = 0; i < Rows * Panels * kPanelVectors; ++i) sums[i % Rows][i / Rows] = splat(0);
      end += tiling.depth(++chain);
    }
  }
}

// Many rows share a copy of each chain, from the slab in which it begins.
__attribute__((noinline)) void share_widened(const BlockLayout& layout, Tiling& tiling, int panel) {
  const Multiply& job = tiling.job;
  const LookedUpCodes codes(layout.levels);
  const RowTiles tiles(job.rows);
  Widener widener;
  alignas(64) float copy[kTilePanels][(FloatLayout::kLongestChain + 2 * kSlab) * kPanel];
  for (int abreast; panel < job.panels; panel += abreast) {
    abreast = job.panels - panel >= kTilePanels ? kTilePanels : 1;
    for (int chain = 0, first = 0; first < job.depth; first += tiling.depth(chain++)) {
      const int begin = first / kSlab * kSlab, end = first + tiling.depth(chain);
      for (int p = 0; p < abreast; ++p) {
        for (int k = begin; k < end; k += kSlab) {
          const int within = k % Grid::kBlock;
          if (k == begin || !within) {
            widener.read(layout, tiling.weights(panel + p, 0), k - within, job.depth);
          }
          store_slab(codes, widener, within / kSlab, copy[p] + (k - begin) * kPanel);
        }
      }
      for (int t = 0; t < tiles.count; ++t) {
        tiling.aim(panel, chain, tiles.first(t));
        Tile& tile = tiling.tile;
        tile.weights = reinterpret_cast<const std::byte*>(copy[0] + (first - begin) * kPanel);
        tile.panel_bytes = sizeof copy[0], tile.ahead = job.weights;
        multiply_abreast<WeightFormat::Float32>(tiles.height(t), abreast, tile, true);
      }
    }
  }
}

void multiply_widened(const Multiply& job) {
  const BlockLayout& layout = layout_of(job.format);
  const FloatLayout floats(WeightFormat::Float32, Dtype::Float32, job.depth);
  Tiling tiling(job, floats.chain, 0, layout.bytes(job.depth));
  int done = 0;
  if constexpr (kHasVectors) {
    with_constant<kWidenedRows>(job.rows, [&](auto rows) {
      constexpr int kPanels = fewer_panels(rows);
      for (; done + kPanels <= job.panels; done += kPanels) {
        stream_widened<rows, kPanels>(layout, tiling, done);
      }
    });
  }
  if (done < job.panels) share_widened(layout, tiling, done);
}

}  // namespace
}  // namespace logitd
