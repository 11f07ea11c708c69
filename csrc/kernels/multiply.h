// Matrix products on weights packed in panels: how one is cut into tiles.
#pragma once

#include "row_tiles.h"
#include "tile.h"

namespace logitd {
namespace {

// Bytes by which prefetching leads a stream of weights that are each used once.
constexpr size_t kStreamAhead = 4096, kWideStreamAhead = 768;

// It gains on Zen 3 with 16-bit weights, and loses there with float32. What was not measured is
// left to the processor's own prefetching.
bool prefetches_wide_streams([[maybe_unused]] size_t step_bytes) {
#ifdef LOGITD_BUILD_AVX2
  return step_bytes == 2 * kPanel && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// As many panels as a tile of so few rows has registers for, where its width is not a full tile's.
constexpr int fewer_panels(int rows) { return rows == 1 ? 4 : rows <= 3 ? 2 : 1; }

// The same for quantised weights.
constexpr int code_panels(int rows) { return rows == 1 ? 2 : 2 / kPanelVectors; }

// The most rows that take weights as they are widened, rather than from a copy of a whole chain.
constexpr int kWidenedRows = 3;

int panels_abreast(int rows, WeightFormat format) {
  if (is_widened(format)) return rows <= kWidenedRows ? fewer_panels(rows) : 1;
  if (is_quantised(format)) return rows <= kCodeRows ? 2 : 1;
  return rows <= kTileRows ? greater(kTilePanels, fewer_panels(rows)) : 1;
}

template <WeightFormat Format, Inputs How = Inputs::Floats>
LOGITD_INLINE void multiply_abreast(int rows, int panels, const Tile& tile, bool long_turns) {
  if (panels == kTilePanels) return multiply_rows<Format, kTilePanels, How>(rows, tile, long_turns);
  if (panels == 1) return multiply_rows<Format, 1, How>(rows, tile);
  if (panels == 3) return multiply_tile<Format, How, 1, 3>(tile);
  if (panels == 4) return multiply_tile<Format, How, 1, 4>(tile);
  if (rows == 1) return multiply_tile<Format, How, 1, 2>(tile);
  if (rows == 2) return multiply_tile<Format, How, 2, 2>(tile);
  return multiply_tile<Format, How, 3, 2>(tile);
}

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

  // What is read next, when each chain's panels from `first` on go together, and `end` is reached.
  const std::byte* after(int first, int end, int chain) const {
    if (end < job.panels) return weights(end, chain);
    return chain + 1 < chains ? weights(first, chain + 1) : weights(job.panels, 0);
  }

  void aim(int panel, int chain, int row) {
    aimed = {chain, row};
    tile.in = job.in + row * job.in_stride + chain * chain_inputs;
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
    const size_t step_bytes = chain_bytes / chain_depth;
    for (int panel = 0, abreast; panel < job.panels; panel += abreast) {
      const int left = job.panels - panel;
      abreast = greater(left >= kTilePanels ? kTilePanels : 1,
                        lesser(left, fewer_panels(job.rows)));
      const bool wide = is_wide_stream(abreast);
      tile.ahead_step = wide && !prefetches_wide_streams(step_bytes) ? 0 : kShortTurn * step_bytes;
      for (int chain = 0; chain < chains; ++chain) {
        aim(panel, chain, 0);
        tile.ahead = tile.weights + (wide ? kWideStreamAhead : kStreamAhead);
        run(job.rows, abreast, false);
      }
    }
  }

  // Takes all rows past each chain of the panels from `first` on. prepare(i, weights, depth) comes
  // first, for each panel of a tile, and then run(rows, panels). The tiles share out the
  // prefetching of the next chain, a step for each `turn`, to read memory evenly.
  template <class Prepare, class Run>
  void share_weights(int first, int turn, Prepare prepare, Run run) {
    const RowTiles tiles(job.rows);
    const size_t shares = size_t(chain_depth) * tiles.count;
    tile.ahead_step = (turn * chain_bytes + shares - 1) / shares;
    for (int chain = 0; chain < chains; ++chain) {
      for (int panel = first, abreast; panel < job.panels; panel += abreast) {
        abreast = job.panels - panel >= kTilePanels ? kTilePanels : 1;
        const std::byte* next = after(first, panel + abreast, chain);
        for (int p = 0; p < abreast; ++p) prepare(p, weights(panel + p, chain), depth(chain));
        for (int t = 0; t < tiles.count; ++t) {
          aim(panel, chain, tiles.first(t));
          tile.ahead = next + t * (chain_depth / turn) * tile.ahead_step;
          run(tiles.height(t), abreast);
        }
      }
    }
  }

  // For weights that are used as they lie.
  template <class Run>
  void each_tile(Run run) {
    if (job.rows <= kTileRows) return stream_weights(run);
    const RowTiles tiles(job.rows);
    const bool long_turns = tiles.count * kShortTurn >= kLongTurn && tiles.least >= kTileRows - 1;
    share_weights(0, long_turns ? kLongTurn : kShortTurn, [](int, const std::byte*, int) {},
                  [&](int rows, int panels) { run(rows, panels, long_turns); });
  }

  const Multiply& job;
  const int chain_depth, chains = (job.depth + chain_depth - 1) / chain_depth;
  const size_t chain_bytes;
  int chain_inputs = chain_depth;
  Tile tile{};
  struct {
    int chain, row;
  } aimed{};
};

template <WeightFormat Format>
void multiply_as(const Multiply& job) {
  const FloatLayout layout(Format, Dtype::Float32, job.depth);
  Tiling tiling(job, layout.chain, layout.chain_bytes(), layout.bytes());
  tiling.each_tile([&](int rows, int panels, bool long_turns) {
    multiply_abreast<Format>(rows, panels, tiling.tile, long_turns);
  });
}

void widen_floats(const std::byte* panel, WeightFormat format, Dtype products, int lane, int depth,
                  float* out) {
  FloatLayout(format, products, depth).each_place(lane, [&](int k, size_t at) {
    std::byte bytes[2 * kLanes] = {};
    if (format == WeightFormat::Float32) {
      std::memcpy(out + k, panel + at, 4);
    } else if (format == WeightFormat::BFloat16) {
      std::memcpy(bytes + 2, panel + at, 2);
      std::memcpy(out + k, bytes, 4);
    } else {
      std::memcpy(bytes, panel + at, 2);
      store_some(out + k, 1, load_float16(bytes));
    }
  });
}

}  // namespace
}  // namespace logitd
