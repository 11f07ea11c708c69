// Tiles of an integer product: some rows by some panels, over one chunk of the depth.
//
// An output begins as its bias, plus what it held if the product accumulates. Then, for each group
// of inputs in order, with S the exact sum of codes times codes:
//
//   out = fma(float(S) * the inputs' scale, the weights' scale, out)
//   out = fma(the weights' minimum, the sum of the inputs, out), if the format has minimums
#pragma once

#include "../kernels/groups.h"
#include "operands.h"

namespace logitd {
namespace {

constexpr Dtype dtype_of(Dot kind) { return kind == Dot::Halves ? Dtype::Int16 : Dtype::Int8; }
constexpr int inputs_per_word(Dot kind) { return kind == Dot::Halves ? 2 : 4; }

struct IntegerTile {
  const std::byte* rows;  // the first one's chunk
  int depth;
  const std::byte* weights;
  size_t panel_bytes;
  bool has_minimums, has_offsets;
  // What to prefetch. It moves by `ahead_step` for each turn of the loop.
  const std::byte* ahead;
  size_t ahead_step, ahead_panel_bytes;
  float* out;
  size_t out_stride, panel_outputs;
};

// A tile's sums over one group, and its totals.
template <Dot Kind, int Group, int Rows, int Columns>
class TileSums {
 public:
  LOGITD_INLINE explicit TileSums(const IntegerTile& tile) : tile_(tile) {
    if constexpr (kHasTotals) {
      each_output([&](int r, int c, float* at) LOGITD_LAMBDA { totals_[r][c] = load(at); });
    }
  }

  LOGITD_INLINE ~TileSums() {
    if constexpr (kHasTotals) {
      each_output([&](int r, int c, float* at) LOGITD_LAMBDA { store(at, totals_[r][c]); });
    }
  }

  LOGITD_INLINE void begin(const std::byte* group) {
    each_sum<Rows, Columns>(
        [&](int r, int c) LOGITD_LAMBDA { sums_[r][c] = splat_word(&terms(group, r).start); });
  }

  template <class Weights>
  LOGITD_INLINE void add(const std::byte* word, Weights weights) {
    add_dots<Kind>(sums_, [&](int r) LOGITD_LAMBDA { return word + r * kRowBytes; }, weights);
  }

  template <class Scale, class Minimum>
  LOGITD_INLINE void finish(const std::byte* group, Scale scale, Minimum minimum) {
    const bool offsets = kOffsetsSums && Kind != Dot::Halves && Group < kIntegerBlock &&
                         tile_.has_offsets;
    if (Group < kIntegerBlock && tile_.has_minimums) {
      if (offsets) finish<true, true>(group, scale, minimum);
      else finish<true, false>(group, scale, minimum);
    } else {
      if (offsets) finish<false, true>(group, scale, minimum);
      else finish<false, false>(group, scale, minimum);
    }
  }

 private:
  static constexpr size_t kRowBytes = chunk_bytes(dtype_of(Kind), Group);
  // Where the sums fill the registers, the totals stay in the outputs.
  static constexpr bool kHasTotals = 2 * Rows * Columns + 4 <= kRegisters;

  LOGITD_INLINE static const GroupTerms& terms(const std::byte* group, int r) {
    return *reinterpret_cast<const GroupTerms*>(group + r * kRowBytes);
  }

  template <class Body>
  LOGITD_INLINE void each_output(Body body) const {
    float* out = tile_.out;
    const size_t stride = tile_.out_stride, panel_outputs = tile_.panel_outputs;
    // Or GCC would work out every address before the loop, and keep them on the stack.
    asm volatile("" : "+r"(out));
    each_sum<Rows, Columns>([&](int r, int c) LOGITD_LAMBDA {
      body(r, c, out + c / kPanelVectors * panel_outputs + c % kPanelVectors * kLanes);
      if (c == Columns - 1) out += stride;
    });
  }

  template <bool HasMinimums, bool HasOffsets, class Scale, class Minimum>
  LOGITD_INLINE void finish(const std::byte* group, Scale scale, Minimum minimum) {
    Vec scales[Columns], input_scale, input_sum;
    LOGITD_UNROLL
    for (int c = 0; c < Columns; ++c) scales[c] = scale(c);
    const auto add_to = [&](int r, int c, Vec& total) LOGITD_LAMBDA {
      if (c == 0) {
        input_scale = splat(terms(group, r).scale), input_sum = splat(terms(group, r).sum);
      }
      const Vec sum = HasOffsets ? floats_of(sums_[r][c]) - input_scale
                                 : sums_as_floats<Kind>(sums_[r][c]) * input_scale;
      add_product(total, sum, scales[c]);
      if constexpr (HasMinimums) add_product(total, input_sum, minimum(c));
    };
    if constexpr (kHasTotals) {
      each_sum<Rows, Columns>([&](int r, int c) LOGITD_LAMBDA { add_to(r, c, totals_[r][c]); });
    } else {
      each_output([&](int r, int c, float* at) LOGITD_LAMBDA {
        Vec total = load(at);
        add_to(r, c, total);
        store(at, total);
      });
    }
  }

  const IntegerTile& tile_;
  Words sums_[Rows][Columns];
  Vec totals_[kHasTotals ? Rows : 1][Columns];
};

// Words of each row in one turn of a tile's loop.
constexpr int kTurn = 4;

// A group of weights as `multiply_words` takes it: scales, any minimums, and then words of codes.
constexpr size_t scales_bytes(bool has_minimums) { return (1 + has_minimums) * kPlaneRowBytes; }

template <Dot Kind, int Group, int Rows, int Panels>
__attribute__((noinline)) void multiply_words(const IntegerTile& tile) {
  constexpr int kTurnInputs = kTurn * inputs_per_word(Kind);
  TileSums<Kind, Group, Rows, Panels * kPanelVectors> sums(tile);
  const std::byte *rows = tile.rows, *weights = tile.weights, *ahead = tile.ahead;
  const size_t panel_bytes = tile.panel_bytes, ahead_panel_bytes = tile.ahead_panel_bytes;
  const size_t ahead_step = tile.ahead_step;
  const bool has_minimums = Group < kIntegerBlock && tile.has_minimums;
  const int turns = (Group < kIntegerBlock ? Group : tile.depth) / kTurnInputs;
  const auto column = [panel_bytes](const std::byte* first, int c) LOGITD_LAMBDA {
    return first + c / kPanelVectors * panel_bytes + c % kPanelVectors * 4 * kLanes;
  };
  const auto prefetch = [&](int line) LOGITD_LAMBDA {
    LOGITD_UNROLL
    for (int p = 0; p < Panels; ++p) {
      __builtin_prefetch(ahead + p * ahead_panel_bytes + 64 * line, 0, 3);
    }
  };
  for (int left = tile.depth; left > 0; left -= Group) {
    const std::byte *group = rows, *headers = weights;
    sums.begin(group);
    rows += sizeof(GroupTerms), weights += scales_bytes(has_minimums);
    _Pragma("GCC unroll 1")
    for (int turn = 0; turn < turns; ++turn) {
      prefetch(0);
      if (ahead_step > 64) prefetch(1);
      if (ahead_step > 128) prefetch(2), prefetch(3);
      LOGITD_UNROLL
      for (int i = 0; i < kTurn; ++i) {
        sums.add(rows + 4 * i, [&](int c) LOGITD_LAMBDA {
          return load_words(column(weights + i * kPlaneRowBytes, c));
        });
      }
      rows += 4 * kTurn, weights += kTurn * kPlaneRowBytes, ahead += ahead_step;
    }
    const auto header = [&](int index) LOGITD_LAMBDA {
      return [&, index](int c) LOGITD_LAMBDA {
        return load(reinterpret_cast<const float*>(column(headers + index * kPlaneRowBytes, c)));
      };
    };
    sums.finish(group, header(0), header(1));
  }
}

// Takes a file's codes out of their slabs, as words for a product. They get `bias_of` added.
template <Dtype Products, int LowBits, int HighBits, bool LookedUp = false>
class SlabWords {
 public:
  static constexpr bool kSmall = LowBits < 8 && !LookedUp, kBytes = Products == Dtype::Int8;
  static constexpr Dot kKind = !kBytes ? Dot::Halves : kSmall ? Dot::SmallBytes : Dot::Bytes;
  static constexpr int kWords = kSlab / inputs_per_word(kKind);
  static constexpr size_t kSlabBytes = plane_bytes(kSlab, LowBits + HighBits);

  LOGITD_INLINE explicit SlabWords(const BlockLayout& layout) {
    if constexpr (LookedUp) levels_ = load_table(layout.levels) ^ each_byte(kBias);
  }

  LOGITD_INLINE Words word(const std::byte* slab, int vector, int index) const {
    if constexpr (kBytes) return quad(slab, vector, index);
    return bytes_as_halves(quad(slab, vector, index / 2), index % 2);
  }

 private:
  static constexpr int kBias = kBytes ? kByteBias : 128;

  // Flipping the top bit of a signed number adds half of its range.
  template <int Bits>
  LOGITD_INLINE static Words field(const std::byte* plane, int vector, int quad, int to,
                                   bool flip) {
    Words words = load_words(plane + quad * Bits / 8 * kPlaneRowBytes + vector * 4 * kLanes);
    if (flip) words = words ^ each_byte(0xff / ((1 << Bits) - 1) << (Bits - 1));
    if constexpr (Bits == 8) return words;
    return shift_left(words, to - quad * Bits % 8) & each_byte(((1 << Bits) - 1) << to);
  }

  LOGITD_INLINE Words quad(const std::byte* slab, int vector, int index) const {
    constexpr bool kFlipsLow = kSmall ? HighBits == 0 : !LookedUp && kBias != 0;
    const Words low = field<LowBits>(slab, vector, index, 0, kFlipsLow);
    if constexpr (LookedUp) return look_up(levels_, low);
    if constexpr (HighBits > 0) {
      return low |
             field<HighBits>(slab + plane_bytes(kSlab, LowBits), vector, index, LowBits, true);
    }
    return low;
  }

  Words levels_{};
};

// A few rows take a file's codes as they lie.
template <int Group, int Rows, int Panels, class Slabs>
__attribute__((noinline)) void multiply_slabs(const IntegerTile& tile, const Groups* groups,
                                              const Slabs slabs) {
  constexpr int kGroupWords = Slabs::kWords * Group / kSlab;
  // Prefetches are spread over a slab's words. Its share of the headers is about one more line.
  constexpr int kLines = (Slabs::kSlabBytes / 64 + 1) * Panels;
  constexpr int kTurns = (kLines + Slabs::kWords - 1) / Slabs::kWords;
  TileSums<Slabs::kKind, Group, Rows, Panels * kPanelVectors> sums(tile);
  const std::byte *rows = tile.rows, *slab = tile.weights, *ahead = tile.ahead;
  const size_t panel_bytes = tile.panel_bytes, ahead_panel_bytes = tile.ahead_panel_bytes;
  for (int g = 0, left = tile.depth; left > 0; left -= kSlab) {
    LOGITD_UNROLL
    for (int first = 0; first < Slabs::kWords; first += kGroupWords, ++g) {
      sums.begin(rows);
      LOGITD_UNROLL
      for (int i = first; i < first + kGroupWords; ++i) {
        LOGITD_UNROLL
        for (int turn = 0; turn < kTurns; ++turn) {
          const int line = i * kTurns + turn;
          const std::byte* next = ahead + line % Panels * ahead_panel_bytes + line / Panels * 64;
          if (line < kLines) __builtin_prefetch(next, 0, 3);
        }
        sums.add(rows + sizeof(GroupTerms) + 4 * (i - first), [&](int c) LOGITD_LAMBDA {
          return slabs.word(slab + c / kPanelVectors * panel_bytes, c % kPanelVectors, i);
        });
      }
      const auto scale = [&](int c) LOGITD_LAMBDA {
        return groups[c / kPanelVectors].scale(g, c % kPanelVectors);
      };
      const auto minimum = [&](int c) LOGITD_LAMBDA {
        return groups[c / kPanelVectors].minimum(g, c % kPanelVectors);
      };
      sums.finish(rows, scale, minimum);
      rows += sizeof(GroupTerms) + 4 * kGroupWords;
    }
    slab += Slabs::kSlabBytes, ahead += tile.ahead_step;
  }
}

// Many rows share a copy of a panel's chunk, which `multiply_words` takes.
template <int Group, class Slabs>
__attribute__((noinline)) void unpack_slabs(const std::byte* slab, int depth, const Groups& groups,
                                            bool has_minimums, const Slabs slabs,
                                            std::byte* out) {
  constexpr int kGroupWords = Slabs::kWords * Group / kSlab;
  for (int g = 0; depth > 0; depth -= kSlab, slab += Slabs::kSlabBytes) {
    LOGITD_UNROLL
    for (int first = 0; first < Slabs::kWords; first += kGroupWords, ++g) {
      LOGITD_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        float* headers = reinterpret_cast<float*>(out) + v * kLanes;
        store(headers, groups.scale(g, v));
        if (has_minimums) store(headers + kPanel, groups.minimum(g, v));
        std::byte* words = out + scales_bytes(has_minimums) + v * 4 * kLanes;
        LOGITD_UNROLL
        for (int i = 0; i < kGroupWords; ++i) {
          store_words(words + i * kPlaneRowBytes, slabs.word(slab, v, first + i));
        }
      }
      out += scales_bytes(has_minimums) + kGroupWords * kPlaneRowBytes;
    }
  }
}

}  // namespace
}  // namespace logitd
