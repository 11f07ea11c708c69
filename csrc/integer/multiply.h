// How an integer product is cut into tiles. No cut changes a result.
#pragma once

#include "../kernels/grids.h"
#include "../kernels/row_tiles.h"
#include "tile.h"

namespace logitd {
namespace {

// Bytes by which prefetching leads a stream of weights that are each used once.
constexpr size_t kStreamAhead = 3072;

// The panels of a tile. A few rows wait for memory, which is quickest as two streams. Short groups
// need registers for their totals too.
constexpr int panels_for(int rows, int group) {
  if (kTilePanels == 1) return rows <= 2 ? 2 : 1;
  return rows <= kTileRows || group < kIntegerBlock ? 2 : kTilePanels;
}

int panels_abreast(int rows, WeightFormat) { return rows <= kTileRows ? 2 : 1; }

// Walks over a product's outputs, some panels at a time, and over the chunks of their depth.
template <Dot Kind, int Group>
class IntegerTiling {
 public:
  IntegerTiling(const Multiply& job, size_t panel_bytes)
      : job_(job), tiles_(job.rows, tile_rows(Kind)) {
    tile.panel_bytes = tile.ahead_panel_bytes = job.panel_step * panel_bytes;
    tile.out_stride = job.out_stride;
    tile.panel_outputs = job.panel_step * kPanel;
  }

  // Moves on to the next panels, and begins their outputs. Returns false if there are none.
  bool next_panels() {
    first_ += panels;
    const int left = job_.panels - first_, most = panels_for(job_.rows, Group);
    if (left <= 0) return false;
    panels = left >= most ? most : 1;
    for (int r = 0; r < job_.rows; ++r) {
      for (int c = 0; c < panels * kPanelVectors; ++c) {
        const size_t at = (first_ + c / kPanelVectors) * tile.panel_outputs +
                          c % kPanelVectors * kLanes;
        float* out = job_.out + r * job_.out_stride + at;
        const Vec bias = job_.bias ? load(job_.bias + at) : splat(0);
        store(out, job_.accumulate ? bias + load(out) : bias);
      }
    }
    return true;
  }

  const std::byte* panel(int index) const {
    return job_.weights + (first_ + index) * tile.ahead_panel_bytes;
  }

  // Where prefetching is to begin during a chunk. Many rows lead by `lead` bytes, and go on from a
  // panel's end to the next tile's panels.
  const std::byte* ahead(int first_input, size_t chunk_bytes, size_t lead) const {
    const size_t done = first_input / kIntegerBlock * chunk_bytes;
    if (job_.rows <= kTileRows) return panel(0) + done + kStreamAhead;
    const size_t all = round_up(job_.depth, kIntegerBlock) / kIntegerBlock * chunk_bytes;
    return done + lead < all ? panel(0) + done + lead : panel(panels) + (done + lead - all);
  }

  void aim(int first_input, int row) {
    const float* chunk = job_.in + first_input / kIntegerBlock * job_.in_stride;
    tile.rows = reinterpret_cast<const std::byte*>(chunk) +
                row * chunk_bytes(dtype_of(Kind), Group);
    tile.depth = int(round_up(lesser(kIntegerBlock, job_.depth - first_input), kSlab));
    tile.out = job_.out + row * job_.out_stride + first_ * tile.panel_outputs;
  }

  // Takes all rows past a chunk of `tile.weights`. The tiles share out the prefetching of so many
  // `bytes` from `next` on, to read memory evenly.
  void multiply_chunk(int first_input, const std::byte* next, size_t bytes) {
    constexpr size_t kTurns = kIntegerBlock / (kTurn * inputs_per_word(Kind));
    tile.ahead_step = (bytes + kTurns * tiles_.count - 1) / (kTurns * tiles_.count);
    for (int t = 0; t < tiles_.count; ++t) {
      aim(first_input, tiles_.first(t));
      tile.ahead = next + t * kTurns * tile.ahead_step;
      if (first_input + kIntegerBlock >= job_.depth) prefetch_next_outputs(tiles_.height(t));
      with_constant<tile_rows(Kind)>(tiles_.height(t), [&](auto rows) {
        constexpr int kFew = panels_for(rows, Group), kMany = panels_for(kTileRows + 1, Group);
        if (panels == kFew) multiply_words<Kind, Group, rows, kFew>(tile);
        else if (panels == kMany) multiply_words<Kind, Group, rows, kMany>(tile);
        else multiply_words<Kind, Group, rows, 1>(tile);
      });
    }
  }

  IntegerTile tile{};
  int panels = 0;

 private:
  // They often lie in another core's cache, and beginning them would wait for each.
  void prefetch_next_outputs(int rows) const {
    for (int r = 0; r < rows; ++r) {
      for (int p = panels; p < 2 * panels; ++p) {
        __builtin_prefetch(tile.out + r * tile.out_stride + p * tile.panel_outputs, 1);
      }
    }
  }

  const Multiply& job_;
  const RowTiles tiles_;
  int first_ = 0;
};

// For weights that were rounded at load.
template <Dot Kind>
void multiply_packed(const Multiply& job) {
  constexpr size_t kBytes = rounded_panel_bytes(dtype_of(Kind), kIntegerBlock);
  IntegerTiling<Kind, kIntegerBlock> tiling(job, rounded_panel_bytes(dtype_of(Kind), job.depth));
  while (tiling.next_panels()) {
    for (int first = 0; first < job.depth; first += kIntegerBlock) {
      tiling.tile.weights = tiling.panel(0) + first / kIntegerBlock * kBytes;
      tiling.multiply_chunk(first, tiling.ahead(first, kBytes, kBytes), kBytes);
    }
  }
}

// For a file's codes.
template <int Group, class Slabs>
void multiply_stored(const Multiply& job, const BlockLayout& layout) {
  constexpr int kMostPanels = panels_for(1, Group), kChunkGroups = kIntegerBlock / Group;
  constexpr size_t kWordsBytes = kIntegerBlock / kSlab * Slabs::kWords * kPlaneRowBytes;
  alignas(64) std::byte unpacked[kMostPanels][kChunkGroups * scales_bytes(true) + kWordsBytes];
  Groups groups[kMostPanels];
  GridSlabs looked_up[kMostPanels];
  const Slabs slabs(layout);
  IntegerTiling<Slabs::kKind, Group> tiling(job, layout.bytes(job.depth));
  IntegerTile& tile = tiling.tile;
  tile.has_minimums = layout.has_minimums();
  tile.has_offsets = has_offsets(layout, dtype_of(Slabs::kKind));
  const size_t chunk_bytes = layout.bytes(kIntegerBlock), chain_bytes = layout.bytes(kBlockChain);
  while (tiling.next_panels()) {
    const bool as_they_lie = kHasVectors && job.rows <= kCodeRows &&
                             tiling.panels == panels_for(job.rows, Group);
    for (int first = 0; first < job.depth; first += kIntegerBlock) {
      const int depth = lesser(kIntegerBlock, job.depth - first);
      const auto [headers, codes] = layout.place_of(first, job.depth);
      const std::byte* first_slab[kMostPanels];
      for (int p = 0; p < tiling.panels; ++p) {
        groups[p].read(layout, tiling.panel(p) + headers, depth, 1, float(layout.middle_code()));
        first_slab[p] = looked_up[p].of(layout, tiling.panel(p) + codes);
      }
      if (!as_they_lie) {
        for (int p = 0; p < tiling.panels; ++p) {
          unpack_slabs<Group>(first_slab[p], depth, groups[p], tile.has_minimums, slabs,
                              unpacked[p]);
        }
        tile.weights = unpacked[0], tile.panel_bytes = sizeof unpacked[0];
        tiling.multiply_chunk(first, tiling.ahead(first, chunk_bytes, chain_bytes), chunk_bytes);
      } else if constexpr (kHasVectors) {
        tiling.aim(first, 0);
        tile.weights = first_slab[0];
        tile.panel_bytes = layout.grid.run ? sizeof(GridSlabs) : tile.ahead_panel_bytes;
        tile.ahead = tiling.ahead(first, chunk_bytes, 0);
        tile.ahead_step = chunk_bytes / (kIntegerBlock / kSlab);
        with_constant<kCodeRows>(job.rows, [&](auto rows) {
          multiply_slabs<Group, rows, panels_for(rows, Group)>(tile, groups, slabs);
        });
      }
    }
  }
}

template <Dtype Products>
void multiply_as(const Multiply& job) {
  if (!is_quantised(job.format)) {
    return multiply_packed<Products == Dtype::Int8 ? Dot::Bytes : Dot::Halves>(job);
  }
  const BlockLayout& layout = layout_of(job.format);
  if (layout.levels) {
    using Slabs = SlabWords<Products, 4, 0, true>;
    return (layout.group == 16 ? multiply_stored<16, Slabs> : multiply_stored<32, Slabs>)(job, layout);
  }
  // The number of bits also says how large a group is.
  switch (layout.code_bits()) {
    case 2: return multiply_stored<16, SlabWords<Products, 2, 0>>(job, layout);
    case 3: return multiply_stored<16, SlabWords<Products, 2, 1>>(job, layout);
    case 4: return multiply_stored<32, SlabWords<Products, 4, 0>>(job, layout);
    case 5: return multiply_stored<32, SlabWords<Products, 4, 1>>(job, layout);
    case 6: return multiply_stored<16, SlabWords<Products, 4, 2>>(job, layout);
    default: return multiply_stored<32, SlabWords<Products, 8, 0>>(job, layout);
  }
}

void multiply(const Multiply& job, Dtype products) {
  (products == Dtype::Int8 ? multiply_as<Dtype::Int8> : multiply_as<Dtype::Int16>)(job);
}

}  // namespace
}  // namespace logitd
