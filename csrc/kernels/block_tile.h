// Tiles of a product with quantised weights.
//
// A total begins as one chain of each group's minimum, if any, times the sum of its inputs. A
// group's inputs times its codes are another chain, whose sum times the scale is added to the
// total. That chain takes the odd one of each pair first, as `vdpbf16ps` does. Codes are multiples
// of 2^24, so with bfloat16 inputs no sum is denormal, and the instruction has nothing to flush.
#pragma once

#include "groups.h"
#include "tile.h"

namespace logitd {
namespace {

// The compiler must not see how they are related. GCC would work out each address that a loop uses
// beforehand, and load it from the stack for each multiplication.
template <int Rows>
class RowPointers {
 public:
  LOGITD_INLINE RowPointers(const float* first, size_t stride) {
    LOGITD_UNROLL
    for (int r = 0; r < Rows; ++r) rows_[r] = first + r * stride;
  }

  LOGITD_INLINE const float* operator[](int r) const { return rows_[r]; }
  LOGITD_INLINE void advance(int floats) {
    LOGITD_UNROLL
    for (const float*& row : rows_) {
      row += floats;
      asm("" : "+r"(row));
    }
  }

 private:
  const float* rows_[Rows];
};

// What a tile needs beside its codes.
struct Scaling {
  const Groups* groups;     // of each panel
  int group;                // its size
  const float* input_sums;  // of the first row's groups, or null if there are no minimums

  template <int Rows, int Columns>
  LOGITD_INLINE void begin(const Tile& tile, Vec (&totals)[Rows][Columns]) const {
    Vec sums[Rows][Columns] = {};
    for (int g = 0, count = input_sums ? tile.depth / group : 0; g < count; ++g) {
      LOGITD_UNROLL
      for (int c = 0; c < Columns; ++c) {
        const Vec minimum = groups[c / kPanelVectors].minimum(g, c % kPanelVectors);
        LOGITD_UNROLL
        for (int r = 0; r < Rows; ++r) {
          add_product(sums[r][c], input_sums + r * tile.in_stride + g, minimum);
        }
      }
    }
    LOGITD_UNROLL
    for (int i = 0; i < Rows * Columns; ++i) totals[i % Rows][i / Rows] = sums[i % Rows][i / Rows];
  }

  // Moves a group's sums into the totals.
  template <int Rows, int Columns>
  LOGITD_INLINE void add(int g, Vec (&sums)[Rows][Columns], Vec (&totals)[Rows][Columns]) const {
    LOGITD_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Vec scale = groups[c / kPanelVectors].scale(g, c % kPanelVectors);
      LOGITD_UNROLL
      for (int r = 0; r < Rows; ++r) {
        totals[r][c] = fma_from_memory(sums[r][c], scale, &totals[r][c]);
        sums[r][c] = splat(0);
      }
    }
  }
};

// The steps of a quad's chain: one for each input, or for each pair.
template <Inputs How>
struct Steps {
  static constexpr int kInputs = 1;
  explicit Steps(const BlockLayout&) {}

  static constexpr int input(int step) { return step ^ 1; }
  LOGITD_INLINE static void add(Vec& sum, const float* x, Vec codes) { add_product(sum, x, codes); }
  template <class Codes>
  LOGITD_INLINE Vec codes(const Codes& codes, Words quad, int index, int step) const {
    return codes.code(quad, index, input(step));
  }
};

#ifdef LOGITD_BUILD_AVX512
template <>
struct Steps<Inputs::NativePairs> : CodePairs {
  static constexpr int kInputs = 2;
  using CodePairs::CodePairs;

  static constexpr int input(int step) { return step; }
  LOGITD_INLINE static void add(Vec& sum, const float* x, Vec codes) { add_pairs(sum, x, codes); }
  template <class Codes>
  LOGITD_INLINE Vec codes(const Codes& codes, Words quad, int index, int step) const {
    return pair(codes, quad, index, 2 * step);
  }
};
#endif

// On codes as they lie.
template <Inputs How, int Rows, int Panels, class Codes>
__attribute__((noinline)) void multiply_codes(const Tile& tile, const Scaling scaling,
                                              const Steps<How> steps, const Codes codes) {
  constexpr int kColumns = kPanelVectors * Panels, kQuadSteps = 4 / steps.kInputs;
  // Prefetches are spread evenly over a slab. Its share of the headers is about one more line.
  constexpr int kQuads = kSlab / 4, kLines = (Codes::kSlabBytes / 64 + 1) * Panels;
  Vec sums[Rows][kColumns] = {}, totals[Rows][kColumns];
  prefetch_outputs<Rows, Panels>(tile);
  scaling.begin(tile, totals);
  const std::byte *slab = tile.weights, *ahead = tile.ahead;
  RowPointers<Rows> in(tile.in, tile.in_stride);
  const size_t panel_bytes = tile.panel_bytes;
  for (int s = 0, g = 0, slabs = tile.depth / kSlab; s < slabs; ++s) {
    LOGITD_UNROLL
    for (int q = 0; q < kQuads; ++q) {
      const int end_line = (q + 1) * kLines / kQuads;
      LOGITD_UNROLL
      for (int line = q * kLines / kQuads; line < end_line; ++line) {
        __builtin_prefetch(ahead + line % Panels * panel_bytes + line / Panels * 64, 0, 2);
      }
      Words quads[kColumns];
      LOGITD_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const int p = c / kPanelVectors, v = c % kPanelVectors;
        quads[c] = codes.quad(slab + p * panel_bytes, v, q);
      }
      LOGITD_UNROLL
      for (int i = 0; i < kQuadSteps * kColumns; ++i) {
        const int step = i / kColumns, c = i % kColumns;
        const Vec weights = steps.codes(codes, quads[c], q, step);
        LOGITD_UNROLL
        for (int r = 0; r < Rows; ++r) {
          steps.add(sums[r][c], in[r] + q * kQuadSteps + steps.input(step), weights);
        }
      }
      const int done = 4 * (q + 1);
      if (done == kSlab || (done == kSmallestGroup && done == scaling.group)) {
        scaling.add(g++, sums, totals);
      }
    }
    slab += codes.kSlabBytes, ahead += tile.ahead_step;
    in.advance(kQuads * kQuadSteps);
  }
  finish_tile(tile, totals);
}

// A chain's codes as a panel of floats.
using Unpacked = float[kBlockChain][kPanel];

void unpack(const BlockLayout& layout, const std::byte* slabs, int depth, Unpacked& out) {
  with_codes(layout, [slabs, depth, &out](const auto codes) {
    for (int s = 0; s < depth / kSlab; ++s) {
      LOGITD_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        LOGITD_UNROLL
        for (int q = 0; q < kSlab / 4; ++q) {
          const Words quad = codes.quad(slabs + s * codes.kSlabBytes, v, q);
          float* to = out[s * kSlab + 4 * q] + v * kLanes;
          LOGITD_UNROLL
          for (int i = 0; i < 4; ++i) store(to + i * kPanel, codes.code(quad, q, i));
        }
      }
    }
  });
}

// The sums fill the registers, so the totals are in memory.
template <int Rows, int Panels>
__attribute__((noinline)) void multiply_unpacked(const Tile& tile, const Scaling scaling) {
  constexpr int kColumns = kPanelVectors * Panels;
  Vec totals[Rows][kColumns];
  prefetch_outputs<Rows, Panels>(tile);
  scaling.begin(tile, totals);
  const float* in[Rows];
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) in[r] = tile.in + r * tile.in_stride;
  const std::byte *weights = tile.weights, *ahead = tile.ahead;
  const size_t ahead_panel_bytes = tile.ahead_panel_bytes, ahead_step = tile.ahead_step;
  const ptrdiff_t depth = tile.depth;
  ptrdiff_t k = 0;
  for (int g = 0; k < depth; ++g) {
    asm volatile("" : "+m"(totals));
    Vec sums[Rows][kColumns] = {};
    const ptrdiff_t end = k + scaling.group;
    do {
      asm("" : "+r"(k));
      LOGITD_UNROLL
      for (int p = 0; p < Panels; ++p) __builtin_prefetch(ahead + p * ahead_panel_bytes, 0, 2);
      LOGITD_UNROLL
      for (int i = 0; i < kLongTurn; ++i) {
        add_step<WeightFormat::Float32, Inputs::Floats>(
            sums, in, k + (i ^ 1), weights + (i ^ 1) * kPlaneRowBytes, sizeof(Unpacked));
      }
      ahead += ahead_step, weights += kLongTurn * kPlaneRowBytes;
    } while ((k += kLongTurn) < end);
    scaling.add(g, sums, totals);
    asm volatile("" : "+m"(totals));
  }
  finish_tile(tile, totals);
}

}  // namespace
}  // namespace logitd
