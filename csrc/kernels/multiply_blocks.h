// Matrix products on quantised weights: how one is cut into tiles. Each way gives the same bits.
#pragma once

#include "block_tile.h"
#include "multiply_widened.h"

namespace logitd {
namespace {

// With `NativePairs`, the inputs must have been rounded.
template <Inputs How>
class BlockProduct {
 public:
  explicit BlockProduct(const Multiply& job) : job_(job) {}

  // Zen takes codes out beside its multiplications, and so does best to repeat that for each tile
  // of rows. Elsewhere they compete, or registers are short, and many rows share a copy in cache.
  template <Maker Of>
  void run() {
    if constexpr (kHasVectors) {
      with_constant<kCodeRows>(job_.rows, [&](auto rows) {
        stream<rows, code_panels(rows)>();
        if constexpr (rows == 1) stream<1, 1>();
      });
    }
    if constexpr (Of == Maker::Amd) {
      if (job_.rows > kCodeRows) repeat<code_panels(kCodeRows)>();
    }
    if (done_ < job_.panels) share();
  }

 private:
  // Of the tile that is aimed at.
  const float* row() const { return job_.in + tiling_.aimed.row * job_.in_stride; }
  int first_input() const { return tiling_.aimed.chain * kBlockChain; }
  Scaling scaling() const {
    if (!layout_.has_minimums()) return {groups_, layout_.group, nullptr};
    return {groups_, layout_.group, row() + prepared_.sums + first_input() / layout_.group};
  }

  template <int Rows, int Panels>
  void multiply_aimed() {
    Tile& tile = tiling_.tile;
    tile.weights += layout_.headers_bytes(tile.depth);
    if (How == Inputs::NativePairs) tile.in = row() + prepared_.pairs + first_input() / 2;
    with_codes(layout_, [&](auto codes) {
      multiply_codes<How, Rows, Panels>(tile, scaling(), steps_, codes);
    });
  }

  void read_headers(int panels, int chain) {
    for (int p = 0; p < panels; ++p) {
      groups_[p].read_for_codes(layout_, tiling_.weights(done_ + p, chain), tiling_.depth(chain));
    }
  }

  // One tile of rows, so that each weight is used once.
  template <int Rows, int Panels>
  void stream() {
    tiling_.tile.ahead_step = tiling_.chain_bytes / kChainSlabs;
    for (; done_ + Panels <= job_.panels; done_ += Panels) {
      for (int chain = 0; chain < tiling_.chains; ++chain) {
        read_headers(Panels, chain);
        tiling_.aim(done_, chain, 0);
        tiling_.tile.ahead = tiling_.tile.weights + kStreamAhead;
        multiply_aimed<Rows, Panels>();
      }
    }
  }

  // The tiles of rows share out the prefetching of the next panels.
  template <int Panels>
  void repeat() {
    const RowTiles tiles(job_.rows);
    const size_t share = tiling_.chain_bytes / tiles.count;
    tiling_.tile.ahead_step = share / kChainSlabs;
    for (int chain = 0; chain < tiling_.chains; ++chain) {
      for (done_ = 0; done_ + Panels <= job_.panels; done_ += Panels) {
        read_headers(Panels, chain);
        const std::byte* next = tiling_.after(0, done_ + Panels, chain);
        for (int t = 0; t < tiles.count; ++t) {
          tiling_.aim(done_, chain, tiles.first(t));
          tiling_.tile.ahead = next + t * share;
          with_constant<kTileRows>(tiles.height(t), [&](auto rows) {
            if constexpr (rows > 1) multiply_aimed<rows, Panels>();
          });
        }
      }
    }
  }

  __attribute__((noinline)) void share() {
    alignas(64) Unpacked unpacked[kTilePanels];
    const auto prepare = [&](int p, const std::byte* chain, int depth) {
      unpack(layout_, groups_[p].read_for_codes(layout_, chain, depth), depth, unpacked[p]);
    };
    tiling_.share_weights(done_, kLongTurn, prepare, [&](int rows, int panels) {
      Tile& tile = tiling_.tile;  // reading a copy would wait for the last tile's stores
      tile.weights = reinterpret_cast<const std::byte*>(unpacked);
      with_constant<kTileRows>(rows, [&](auto height) {
        if (panels == 1) multiply_unpacked<height, 1>(tile, scaling());
        else multiply_unpacked<height, kTilePanels>(tile, scaling());
      });
    });
  }

  static constexpr int kChainSlabs = kBlockChain / kSlab;

  const Multiply& job_;
  const BlockLayout& layout_ = layout_of(job_.format);
  const PreparedRow prepared_{job_.depth};
  const Steps<How> steps_{layout_};
  Tiling tiling_{job_, kBlockChain, layout_.bytes(kBlockChain), layout_.bytes(job_.depth)};
  Groups groups_[greater(kTilePanels, code_panels(1))];
  int done_ = 0;  // panels
};

template <Maker Of>
void multiply(const Multiply& job) {
  switch (job.format) {
    case WeightFormat::Float32: return multiply_as<WeightFormat::Float32>(job);
    case WeightFormat::Float16: return multiply_as<WeightFormat::Float16>(job);
    case WeightFormat::BFloat16: return multiply_as<WeightFormat::BFloat16>(job);
    default:
      if (is_widened(job.format)) return multiply_widened(job);
      return BlockProduct<Inputs::Floats>(job).run<Of>();
  }
}

// To the very floats that ggml gives.
void widen_blocks(const std::byte* panel, const BlockLayout& layout, int lane, int depth,
                  float* out) {
  Unpacked codes;
  Groups groups;
  GridSlabs looked_up;
  const int vector = lane / kLanes;
  for (int first = 0; first < depth; first += Grid::kBlock) {
    const int chain = lesser(Grid::kBlock, depth - first);
    const BlockLayout::Place place = layout.place_of(first, depth);
    groups.read(layout, panel + place.header, chain, 1, 0);
    unpack(layout, looked_up.of(layout, panel + place.codes), chain, codes);
    for (int k = 0; k < chain; ++k) {
      const int g = k / layout.group;
      Vec weights = load(codes[k] + vector * kLanes) * splat(code_unit(layout));
      weights = layout.has_minimums() ? fma(weights + splat(float(layout.middle_code())),
                                            groups.scale(g, vector), groups.minimum(g, vector))
                                      : weights * groups.scale(g, vector);
      float lanes[kLanes];
      store(lanes, weights);
      out[first + k] = lanes[lane % kLanes];
    }
  }
}

void widen_row(const std::byte* panel, WeightFormat format, Dtype products, int lane, int depth,
               float* out) {
  if (is_quantised(format)) return widen_blocks(panel, layout_of(format), lane, depth, out);
  widen_floats(panel, format, products, lane, depth, out);
}

}  // namespace
}  // namespace logitd
