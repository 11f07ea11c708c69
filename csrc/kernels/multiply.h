// Matrix products on weights packed in panels of [depth][16 outputs].
#pragma once

#include "kernels.h"
#include "vec.h"

namespace logitd {
namespace {

constexpr int kTileRows = 6;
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

template <WeightFormat Format>
LOGITD_INLINE void load_weights(const std::byte* from, Vec& low, Vec& high) {
  if constexpr (Format == WeightFormat::BFloat16) {
    load_bfloat16_pairs(from, low, high);
  } else if constexpr (Format == WeightFormat::Float16) {
    low = load_float16(from);
    high = load_float16(from + 2 * kLanes);
  } else {
    low = load(reinterpret_cast<const float*>(from));
    high = load(reinterpret_cast<const float*>(from) + kLanes);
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
  const float* bias;
  bool accumulate;
  float* out;
  size_t out_stride;
};

template <int Rows, int Panels>
LOGITD_INLINE void finish_tile(const Tile& tile, const Vec (&sums)[Rows][2 * Panels]) {
  const float* bias = tile.bias;
  const bool accumulate = tile.accumulate;
  float* out = tile.out;
  const size_t out_stride = tile.out_stride, panel_outputs = tile.panel_outputs;
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r, out += out_stride) {
    LOGITD_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) {
      const size_t at = v / 2 * panel_outputs + v % 2 * kLanes;
      Vec sum = sums[r][v];
      if (bias) sum = sum + load(bias + at);
      if (accumulate) sum = sum + load(out + at);
      store(out + at, sum);
    }
  }
}

template <WeightFormat Format, int Rows, int Panels, int Steps = kShortTurn>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  Vec sums[Rows][2 * Panels];
  const float* in[Rows];
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    in[r] = tile.in + r * tile.in_stride;
    LOGITD_UNROLL
    for (int v = 0; v < 2 * Panels; ++v) sums[r][v] = splat(0);
  }
  const std::byte* weights = tile.weights;
  const std::byte* ahead = tile.ahead;
  const size_t panel_bytes = tile.panel_bytes, ahead_step = tile.ahead_step;
  const ptrdiff_t depth = tile.depth;

  auto step = [&](ptrdiff_t k) __attribute__((always_inline)) {
    LOGITD_UNROLL
    for (int p = 0; p < Panels; ++p) {
      Vec low, high;
      load_weights<Format>(weights + p * panel_bytes, low, high);
      LOGITD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Vec x = splat(in[r][k]);
        add_product(sums[r][2 * p], x, low);
        add_product(sums[r][2 * p + 1], x, high);
      }
    }
    weights += kStepBytes<Format>;
  };
  ptrdiff_t k = 0;
  for (; k + Steps <= depth; k += Steps, ahead += ahead_step) {
    asm("" : "+r"(k));  // one index for all rows, not a pointer to advance for each
    // With three or more streams, the processor's own prefetching does better alone.
    LOGITD_UNROLL
    for (int p = 0; p < (Panels <= 2 ? Panels : 0); ++p) {
      __builtin_prefetch(ahead + p * panel_bytes, 0, 2);
      if (Format == WeightFormat::Float32) __builtin_prefetch(ahead + p * panel_bytes + 64, 0, 2);
    }
    LOGITD_UNROLL
    for (int i = 0; i < Steps; ++i) step(k + i);
  }
  _Pragma("GCC unroll 1")
  for (; k < depth; ++k) step(k);
  finish_tile<Rows, Panels>(tile, sums);
}

template <WeightFormat Format>
LOGITD_INLINE void multiply_rows(int rows, const Tile& tile, bool long_turns = false) {
  if (long_turns && rows == kTileRows) return multiply_tile<Format, kTileRows, 1, kLongTurn>(tile);
  if (long_turns && rows == 5) return multiply_tile<Format, 5, 1, kLongTurn>(tile);
  switch (rows) {
    case 1: return multiply_tile<Format, 1, 1>(tile);
    case 2: return multiply_tile<Format, 2, 1>(tile);
    case 3: return multiply_tile<Format, 3, 1>(tile);
    case 4: return multiply_tile<Format, 4, 1>(tile);
    case 5: return multiply_tile<Format, 5, 1>(tile);
    default: return multiply_tile<Format, kTileRows, 1>(tile);
  }
}

template <WeightFormat Format>
LOGITD_INLINE void multiply_abreast(int rows, int panels, const Tile& tile) {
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
    tile.panel_bytes = job.panel_step * panel_bytes;
    tile.panel_outputs = job.panel_step * kPanel;
  }

  const std::byte* weights(int panel, int chain) const {
    return job.weights + panel * tile.panel_bytes + chain * chain_bytes;
  }
  int depth(int chain) const { return lesser(chain_depth, job.depth - chain * chain_depth); }

  void aim(int panel, int chain, int row) {
    tile.in = job.in + row * job.in_stride + chain * chain_depth;
    tile.depth = depth(chain);
    tile.weights = weights(panel, chain);
    tile.bias = job.bias && chain == 0 ? job.bias + panel * tile.panel_outputs : nullptr;
    tile.accumulate = job.accumulate || chain > 0;
    tile.out = job.out + row * job.out_stride + panel * tile.panel_outputs;
  }

  // Takes all rows past each chain of the panels from `first` on. prepare(weights, depth) gives
  // that chain in `Format`. Its tiles share out the prefetching of the next, to read memory evenly.
  template <WeightFormat Format, class Prepare>
  void share_weights(int first, Prepare prepare) {
    const RowTiles tiles(job.rows);
    const bool long_turns = tiles.count * kShortTurn >= kLongTurn && tiles.least >= 5;
    const int turn = long_turns ? kLongTurn : kShortTurn;
    const size_t shares = size_t(chain_depth) * tiles.count;
    tile.ahead_step = (turn * chain_bytes + shares - 1) / shares;
    for (int chain = 0; chain < chains; ++chain) {
      for (int panel = first; panel < job.panels; ++panel) {
        const std::byte* next = panel + 1 < job.panels ? weights(panel + 1, chain)
                                : chain + 1 < chains   ? weights(first, chain + 1)
                                                       : weights(job.panels, 0);
        const std::byte* prepared = prepare(weights(panel, chain), depth(chain));
        for (int t = 0; t < tiles.count; ++t) {
          aim(panel, chain, tiles.first(t));
          tile.weights = prepared;
          tile.ahead = next + t * (chain_depth / turn) * tile.ahead_step;
          multiply_rows<Format>(tiles.height(t), tile, long_turns);
        }
      }
    }
  }

  const Multiply& job;
  const int chain_depth, chains = (job.depth + chain_depth - 1) / chain_depth;
  const size_t chain_bytes;
  Tile tile{};
};

template <WeightFormat Format>
void multiply_as(const Multiply& job) {
  constexpr size_t step = kStepBytes<Format>;
  constexpr size_t kStreamAhead = 4096;
  const int chains = (job.depth + kLongestChain - 1) / kLongestChain;
  const int chain_depth = (job.depth + chains - 1) / chains;
  Tiling tiling(job, chain_depth, chain_depth * step, job.depth * step);
  if (job.rows > kTileRows) {
    return tiling.share_weights<Format>(0, [](const std::byte* weights, int) { return weights; });
  }

  // Each weight is used once, so memory is the limit: read several panels abreast, in order.
  Tile& tile = tiling.tile;
  tile.ahead_step = kShortTurn * step;
  for (int panel = 0, abreast; panel < job.panels; panel += abreast) {
    abreast = lesser(job.panels - panel, most_panels_abreast(job.rows, Format));
    for (int chain = 0; chain < tiling.chains; ++chain) {
      tiling.aim(panel, chain, 0);
      tile.ahead = tile.weights + kStreamAhead / (abreast * abreast);
      multiply_abreast<Format>(job.rows, abreast, tile);
    }
  }
}

template <WeightFormat Format>
void widen_as(const std::byte* panel, int lane, int depth, float* out) {
  for (int k = 0; k < depth; ++k) {
    Vec low, high;
    float lanes[kLanes];
    load_weights<Format>(panel + k * kStepBytes<Format>, low, high);
    store(lanes, lane < kLanes ? low : high);
    out[k] = lanes[lane % kLanes];
  }
}

}  // namespace
}  // namespace logitd
