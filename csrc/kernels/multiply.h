// Matrix products on weights packed in panels of [depth][16 outputs].
#pragma once

#include "kernels.h"
#include "vec.h"

namespace logitd {
namespace {

// A sum over the depth is cut into equal runs of at most this length, each one chain of fused
// multiply-adds. That keeps the operands in cache and the rounding error small. The cut depends
// on the depth alone, and changing it changes the numerics.
constexpr int kLongestChain = 768;

// Steps of depth in one turn of a tile's loop, which also prefetches once. Long turns have fewer
// instructions, which counts when another thread shares the core, but can only prefetch enough
// where several tiles use the same weights.
constexpr int kShortTurn = 2, kLongTurn = 8;

template <WeightFormat Format>
constexpr size_t kStepBytes = kPanel * (Format == WeightFormat::Float32 ? 4 : 2);

// A panel's weights for one input.
template <WeightFormat Format>
LOGITD_INLINE void load_weights(const std::byte* from, Vec* to) {
  if constexpr (Format == WeightFormat::BFloat16) return load_bfloat16_panel(from, to);
  LOGITD_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    to[v] = Format == WeightFormat::Float16
                ? load_float16(from + 2 * v * kLanes)
                : load(reinterpret_cast<const float*>(from) + v * kLanes);
  }
}

struct Tile {
  const float* in;
  size_t in_stride;
  int depth;
  const std::byte* weights;
  size_t panel_bytes;    // from one panel's weights to the next's
  size_t panel_outputs;  // and likewise in `bias` and `out`
  const std::byte* ahead;  // what to prefetch, moving by `ahead_step` each turn of the loop
  size_t ahead_step;
  size_t ahead_panel_bytes;  // differs from `panel_bytes` where `weights` is a copy
  const float* bias;
  bool accumulate;
  float* out;
  size_t out_stride;
};

template <int Rows, int Columns>
LOGITD_INLINE void finish_tile(const Tile& tile, const Vec (&sums)[Rows][Columns]) {
  const float* bias = tile.bias;
  const bool accumulate = tile.accumulate;
  float* out = tile.out;
  const size_t out_stride = tile.out_stride, panel_outputs = tile.panel_outputs;
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r, out += out_stride) {
    LOGITD_UNROLL
    for (int v = 0; v < Columns; ++v) {
      const size_t at = v / kPanelVectors * panel_outputs + v % kPanelVectors * kLanes;
      Vec sum = sums[r][v];
      if (bias) sum = sum + load(bias + at);
      if (accumulate) sum = sum + load(out + at);
      store(out + at, sum);
    }
  }
}

template <WeightFormat Format, int Rows, int Panels, int Steps = kShortTurn>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  Vec sums[Rows][kPanelVectors * Panels];
  const float* in[Rows];
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    in[r] = tile.in + r * tile.in_stride;
    LOGITD_UNROLL
    for (int v = 0; v < kPanelVectors * Panels; ++v) sums[r][v] = splat(0);
  }
  const std::byte* weights = tile.weights;
  const std::byte* ahead = tile.ahead;
  const size_t panel_bytes = tile.panel_bytes, ahead_step = tile.ahead_step;
  // Only a tile of one panel gets a copy in the narrow builds, which so save a register.
  const size_t ahead_panel_bytes = kTilePanels > 1 ? tile.ahead_panel_bytes : panel_bytes;
  const ptrdiff_t depth = tile.depth;
  // The panels whose weights are in registers together.
  constexpr int kHeld = Panels < kTilePanels ? Panels : kTilePanels;

  auto step = [&](ptrdiff_t k) __attribute__((always_inline)) {
    LOGITD_UNROLL
    for (int first = 0; first < Panels; first += kHeld) {
      // Loads the inputs again for each panel, where keeping them would spill.
      if (Rows * (kPanelVectors * Panels + 1) + 3 > kRegisters && kHeld < Panels) {
        asm volatile("" ::: "memory");
      }
      Vec held[kHeld * kPanelVectors];
      LOGITD_UNROLL
      for (int p = 0; p < kHeld; ++p) {
        load_weights<Format>(weights + (first + p) * panel_bytes, held + p * kPanelVectors);
      }
      LOGITD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(in[r][k]);
        LOGITD_UNROLL
        for (int v = 0; v < kHeld * kPanelVectors; ++v) {
          add_product(sums[r][first * kPanelVectors + v], x, held[v]);
        }
      }
    }
    weights += kStepBytes<Format>;
  };
  ptrdiff_t k = 0;
  for (; k + Steps <= depth; k += Steps, ahead += ahead_step) {
    asm("" : "+r"(k));  // one index for all rows, not a pointer to advance for each
    // For one row and three or more streams, the processor's own prefetching does better alone.
    LOGITD_UNROLL
    for (int p = 0; p < (Panels <= 2 || Rows > 1 ? Panels : 0); ++p) {
      const std::byte* line = ahead + p * ahead_panel_bytes;
      __builtin_prefetch(line, 0, 2);
      if (Format == WeightFormat::Float32) __builtin_prefetch(line + 64, 0, 2);
    }
    LOGITD_UNROLL
    for (int i = 0; i < Steps; ++i) step(k + i);
  }
  _Pragma("GCC unroll 1")
  for (; k < depth; ++k) step(k);
  finish_tile(tile, sums);
}

template <WeightFormat Format, int Panels = 1>
LOGITD_INLINE void multiply_rows(int rows, const Tile& tile, bool long_turns = false) {
  with_constant<kTileRows>(rows, [&](auto height) __attribute__((always_inline)) {
    if constexpr (Panels == kTilePanels && height >= kTileRows - 1) {
      if (long_turns) return multiply_tile<Format, height, Panels, kLongTurn>(tile);
    }
    multiply_tile<Format, height, Panels>(tile);
  });
}

// As many panels as a tile of so few rows has registers for, where its width is not a full tile's.
constexpr int fewer_panels(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

int panels_abreast(int rows, WeightFormat format) {
  if (is_quantised(format)) return rows <= kCodeRows ? 2 : 1;
  return rows <= kTileRows ? greater(kTilePanels, fewer_panels(rows)) : 1;
}

template <WeightFormat Format>
LOGITD_INLINE void multiply_abreast(int rows, int panels, const Tile& tile, bool long_turns) {
  if (panels == kTilePanels) return multiply_rows<Format, kTilePanels>(rows, tile, long_turns);
  if (panels == 1) return multiply_rows<Format>(rows, tile);
  if (panels == 3) return multiply_tile<Format, 1, 3>(tile);
  if (panels == 4) return multiply_tile<Format, 1, 4>(tile);
  if (rows == 1) return multiply_tile<Format, 1, 2>(tile);
  if (rows == 2) return multiply_tile<Format, 2, 2>(tile);
  return multiply_tile<Format, 3, 2>(tile);
}

// Cuts rows into tiles of nearly equal height, since a short tile leaves the multipliers idle.
struct RowTiles {
  explicit RowTiles(int rows)
      : count((rows + kTileRows - 1) / kTileRows), least(rows / count), taller(rows % count) {}
  int first(int tile) const { return tile * least + lesser(tile, taller); }
  int height(int tile) const { return least + (tile < taller); }
  int count, least, taller;
};

// Cuts a product into tiles: by panel, by chain and by row.
struct Tiling {
  Tiling(const Multiply& job, int chain_depth, size_t chain_bytes, size_t panel_bytes)
      : job(job), chain_depth(chain_depth), chain_bytes(chain_bytes) {
    tile.in_stride = job.in_stride;
    tile.out_stride = job.out_stride;
    tile.ahead_panel_bytes = job.panel_step * panel_bytes;
    tile.panel_outputs = job.panel_step * kPanel;
  }

  const std::byte* weights(int panel, int chain) const {
    return job.weights + panel * tile.ahead_panel_bytes + chain * chain_bytes;
  }
  int depth(int chain) const { return lesser(chain_depth, job.depth - chain * chain_depth); }

  void aim(int panel, int chain, int row) {
    tile.in = job.in + row * job.in_stride + chain * chain_depth;
    tile.depth = depth(chain);
    tile.weights = weights(panel, chain);
    tile.panel_bytes = tile.ahead_panel_bytes;
    tile.bias = job.bias && chain == 0 ? job.bias + panel * tile.panel_outputs : nullptr;
    tile.accumulate = job.accumulate || chain > 0;
    tile.out = job.out + row * job.out_stride + panel * tile.panel_outputs;
  }

  // For a few rows. Each weight is used once, so memory is the limit: read several panels abreast,
  // in order. run(rows, panels, long_turns) multiplies `tile`.
  template <class Run>
  void stream_weights(Run run) {
    tile.ahead_step = kShortTurn * chain_bytes / chain_depth;
    for (int panel = 0, abreast; panel < job.panels; panel += abreast) {
      const int left = job.panels - panel;
      abreast = greater(left >= kTilePanels ? kTilePanels : 1, lesser(left, fewer_panels(job.rows)));
      for (int chain = 0; chain < chains; ++chain) {
        aim(panel, chain, 0);
        tile.ahead = tile.weights + (abreast == 1 ? 4096 : 1024);
        run(job.rows, abreast, false);
      }
    }
  }

  // Takes all rows past each chain of the panels from `first` on. prepare(i, weights, depth) comes
  // first, for each panel of a tile. The tiles share out the prefetching of the next chain, to read
  // memory evenly.
  template <class Prepare, class Run>
  void share_weights(int first, Prepare prepare, Run run) {
    const RowTiles tiles(job.rows);
    const bool long_turns = tiles.count * kShortTurn >= kLongTurn && tiles.least >= kTileRows - 1;
    const int turn = long_turns ? kLongTurn : kShortTurn;
    const size_t shares = size_t(chain_depth) * tiles.count;
    tile.ahead_step = (turn * chain_bytes + shares - 1) / shares;
    for (int chain = 0; chain < chains; ++chain) {
      for (int panel = first, abreast; panel < job.panels; panel += abreast) {
        abreast = job.panels - panel >= kTilePanels ? kTilePanels : 1;
        const std::byte* next = panel + abreast < job.panels ? weights(panel + abreast, chain)
                                : chain + 1 < chains         ? weights(first, chain + 1)
                                                             : weights(job.panels, 0);
        for (int p = 0; p < abreast; ++p) prepare(p, weights(panel + p, chain), depth(chain));
        for (int t = 0; t < tiles.count; ++t) {
          aim(panel, chain, tiles.first(t));
          tile.ahead = next + t * (chain_depth / turn) * tile.ahead_step;
          run(tiles.height(t), abreast, long_turns);
        }
      }
    }
  }

  // For weights that are used as they lie.
  template <class Run>
  void each_tile(Run run) {
    if (job.rows <= kTileRows) return stream_weights(run);
    share_weights(0, [](int, const std::byte*, int) {}, run);
  }

  const Multiply& job;
  const int chain_depth, chains = (job.depth + chain_depth - 1) / chain_depth;
  const size_t chain_bytes;
  Tile tile{};
};

template <WeightFormat Format>
void multiply_as(const Multiply& job) {
  constexpr size_t step = kStepBytes<Format>;
  const int chains = (job.depth + kLongestChain - 1) / kLongestChain;
  const int chain_depth = (job.depth + chains - 1) / chains;
  Tiling tiling(job, chain_depth, chain_depth * step, job.depth * step);
  tiling.each_tile([&](int rows, int panels, bool long_turns) {
    multiply_abreast<Format>(rows, panels, tiling.tile, long_turns);
  });
}

template <WeightFormat Format>
void widen_as(const std::byte* panel, int lane, int depth, float* out) {
  for (int k = 0; k < depth; ++k) {
    Vec weights[kPanelVectors];
    float lanes[kLanes];
    load_weights<Format>(panel + k * kStepBytes<Format>, weights);
    store(lanes, weights[lane / kLanes]);
    out[k] = lanes[lane % kLanes];
  }
}

}  // namespace
}  // namespace logitd
