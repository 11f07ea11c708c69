// A tile of a matrix product: some rows by some panels, whose sums stay in registers.
#pragma once

#include "flush.h"
#include "kernels.h"

namespace logitd {
namespace {

// Steps of depth in one turn of a tile's loop, which also prefetches once. Long turns have fewer
// instructions, which counts when another thread shares the core, but can only prefetch enough
// where several tiles use the same weights.
constexpr int kShortTurn = 2, kLongTurn = 8;

// One row's tile in a narrow build. It reads so many streams that prefetching into the caches does
// worse than the processor alone, so its prefetches are non-temporal.
constexpr bool is_wide_stream(int panels) { return panels > greater(2, kTilePanels); }

// What one step of a tile's depth takes from each row: a float, a pair of bfloat16s as two floats,
// or the pair as one word, for the processor's own instruction.
enum class Inputs { Floats, Pairs, NativePairs };

template <Inputs How>
constexpr int kStepInputs = How == Inputs::Pairs ? 2 : 1;
template <WeightFormat Format, Inputs How = Inputs::Floats>
constexpr size_t kStepBytes =
    kPanel * (Format == WeightFormat::Float32 || How != Inputs::Floats ? 4 : 2);

// A panel's weights for one input. Bfloat16s are the even or the odd ones of their pairs.
template <WeightFormat Format, Inputs How = Inputs::Floats>
LOGITD_INLINE void load_weights(const std::byte* from, Vec* to, bool odd) {
  LOGITD_UNROLL
  for (int v = 0; v < kPanelVectors; ++v) {
    if constexpr (Format == WeightFormat::Float16) {
      to[v] = load_float16(from + v * 2 * kLanes);
    } else if constexpr (Format == WeightFormat::BFloat16 && How != Inputs::NativePairs) {
      to[v] = load_bfloat16(from + v * 4 * kLanes, odd);
    } else {
      to[v] = load(reinterpret_cast<const float*>(from) + v * kLanes);
    }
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

// Outputs often lie in another core's cache, and would hold up the end of the tile.
template <int Rows, int Panels>
LOGITD_INLINE void prefetch_outputs(const Tile& tile) {
  LOGITD_UNROLL
  for (int i = 0; i < Rows * Panels; ++i) {
    const float* line = tile.out + i / Panels * tile.out_stride + i % Panels * tile.panel_outputs;
    __builtin_prefetch(line, 1);
  }
}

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

template <WeightFormat Format, Inputs How, int Rows, int Columns>
LOGITD_INLINE void add_step(Vec (&sums)[Rows][Columns], const float* const* in, ptrdiff_t k,
                            const std::byte* weights, size_t panel_bytes, bool odd = false) {
  // The vectors of weights that are in registers together.
  constexpr int kMost = kTilePanels * kPanelVectors, kHeld = Columns < kMost ? Columns : kMost;
  LOGITD_UNROLL
  for (int i = kStepInputs<How> - 1; i >= 0; --i) {
    LOGITD_UNROLL
    for (int first = 0; first < Columns; first += kHeld) {
      // Makes the compiler load operands again, where keeping them would spill.
      constexpr bool kHalves = Format == WeightFormat::BFloat16 && How != Inputs::NativePairs;
      if (kHalves || (kHeld < Columns && Rows * (Columns + 1) + 3 > kRegisters)) {
        asm volatile("" ::: "memory");
      }
      Vec held[kHeld];
      LOGITD_UNROLL
      for (int v = 0; v < kHeld; v += kPanelVectors) {
        load_weights<Format, How>(weights + (first + v) / kPanelVectors * panel_bytes, held + v,
                                  odd || i);
      }
      LOGITD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec x = splat(in[r][k * kStepInputs<How> + i]);
        LOGITD_UNROLL
        for (int v = 0; v < kHeld; ++v) {
          if constexpr (How == Inputs::NativePairs) add_pairs(sums[r][first + v], x, held[v]);
          else add_product(sums[r][first + v], x, held[v]);
        }
      }
    }
  }
}

// A tile of bfloat16 pairs, by the definition.
[[maybe_unused]] void multiply_pairs_plainly(const Tile& tile, int rows, int panels) {
  for (int i = 0; i < rows * panels; ++i) {
    const int r = i / panels, p = i % panels;
    float lanes[kPanel] = {}, weights[kLanes];
    for (int k = 0; k < 2 * tile.depth; ++k) {
      const std::byte* pairs = tile.weights + p * tile.panel_bytes + k / 2 * kPlaneRowBytes;
      const float x = tile.in[r * tile.in_stride + (k ^ 1)];
      for (float* sum = lanes; sum < lanes + kPanel; sum += kLanes, pairs += 4 * kLanes) {
        store(weights, load_bfloat16(pairs, k % 2 == 0));
        for (int j = 0; j < kLanes; ++j) sum[j] = add_flushed_product(sum[j], x, weights[j]);
      }
    }
    Vec sums[1][kPanelVectors];
    for (int v = 0; v < kPanelVectors; ++v) sums[0][v] = load(lanes + v * kLanes);
    Tile part = tile;
    part.out += r * tile.out_stride + p * tile.panel_outputs;
    if (part.bias) part.bias += p * tile.panel_outputs;
    finish_tile(part, sums);
  }
}

template <WeightFormat Format, Inputs How, int Rows, int Panels, int Steps = kShortTurn>
__attribute__((noinline)) void multiply_tile(const Tile& tile) {
  prefetch_outputs<Rows, Panels>(tile);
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

  auto step = [&](ptrdiff_t k, bool odd) __attribute__((always_inline)) {
    constexpr bool kSharesWords = Format == WeightFormat::BFloat16 && How == Inputs::Floats;
    add_step<Format, How>(sums, in, k, weights, panel_bytes, kSharesWords && odd);
    weights += (kSharesWords ? 2 * odd : 1) * kStepBytes<Format, How>;
  };
  [[maybe_unused]] std::conditional_t<How == Inputs::Pairs, Flushing, bool> flushing;
  ptrdiff_t k = 0;
  for (; k + Steps <= depth; k += Steps, ahead += ahead_step) {
    asm("" : "+r"(k));  // one index for all rows, not a pointer to advance for each
    LOGITD_UNROLL
    for (int p = 0; p < Panels; ++p) {
      constexpr int kLocality = is_wide_stream(Panels) ? 0 : 2;
      const std::byte* line = ahead + p * ahead_panel_bytes;
      __builtin_prefetch(line, 0, kLocality);
      if (kStepBytes<Format, How> == 64) __builtin_prefetch(line + 64, 0, kLocality);
    }
    LOGITD_UNROLL
    for (int i = 0; i < Steps; ++i) step(k + i, i % 2);
  }
  _Pragma("GCC unroll 1")
  for (; Steps > 2 && k + 2 <= depth; k += 2) step(k, false), step(k + 1, true);
  if (k < depth) step(k, false);
  if constexpr (How == Inputs::Pairs) {
    if (!flushing.finish(sums)) return multiply_pairs_plainly(tile, Rows, Panels);
  }
  finish_tile(tile, sums);
}

template <WeightFormat Format, int Panels = 1, Inputs How = Inputs::Floats>
LOGITD_INLINE void multiply_rows(int rows, const Tile& tile, bool long_turns = false) {
  with_constant<kTileRows>(rows, [&](auto height) __attribute__((always_inline)) {
    if constexpr (Panels == kTilePanels && height >= kTileRows - 1) {
      if (long_turns) return multiply_tile<Format, How, height, Panels, kLongTurn>(tile);
    }
    multiply_tile<Format, How, height, Panels>(tile);
  });
}

}  // namespace
}  // namespace logitd
