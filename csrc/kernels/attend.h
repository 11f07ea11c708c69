// Attention on cached keys and values. Prefill and decoding run the same code.
//
// A score is one chain over the head's dimensions, the softmax takes two passes, and an output
// is one chain by position. An online softmax would make the bits depend on the batch.
#pragma once

#include "multiply.h"
#include "scans.h"

namespace logitd {
namespace {

// The passes prefetch as they go, which misses much of a short span, and a few queries have too
// little arithmetic to hide that behind. Loads in four streams are quicker than prefetches.
constexpr int kShortSpan = 256;
void fetch_span(const Attend& job, int begin, int end) {
  const volatile float *keys = job.keys, *values = job.values;
  const int half = (end - begin + 1) / 2;
  for (int position = begin; position < begin + half; ++position) {
    const int64_t early = job.offsets[position], late = job.offsets[lesser(position + half, end - 1)];
    for (int d = 0; d < job.width; d += kPanel) {
      (void)keys[early + d], (void)values[early + d], (void)keys[late + d], (void)values[late + d];
    }
  }
}

// Transposes the keys from `first` on into panels, and multiplies the queries by those.
template <int Panels>
LOGITD_INLINE void score_panels(const Attend& job, const RowTiles& tiles, int first, int end,
                                float* panels) {
  const int width = job.width;
  for (int key = 0; key < Panels * kPanel; key += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      const float* later = job.keys + job.offsets[first + 2 * kPanel + key + i];
      for (int d = 0; d < width; d += kPanel) __builtin_prefetch(later + d, 0, 2);
    }
    const float* keys[kLanes];
    for (int i = 0; i < kLanes; ++i) keys[i] = job.keys + job.offsets[lesser(first + key + i, end - 1)];
    float* to = panels + key / kPanel * kPanel * width + key % kPanel;
    for (int d = 0; d < width; d += 4) {
      Vec columns[4];
      load_columns(keys, d, columns);
      LOGITD_UNROLL
      for (int c = 0; c < 4; ++c) store(to + (d + c) * kPanel, columns[c]);
    }
  }
  Tile tile{};
  tile.in_stride = tile.depth = width;
  tile.ahead = tile.weights = reinterpret_cast<const std::byte*>(panels);
  tile.panel_bytes = kPanel * width * sizeof(float);
  tile.panel_outputs = kPanel;
  tile.out_stride = job.scores_stride;
  for (int t = 0; t < tiles.count; ++t) {
    tile.in = job.queries + tiles.first(t) * width;
    tile.out = job.scores + tiles.first(t) * job.scores_stride + first;
    multiply_rows<WeightFormat::Float32, Panels>(tiles.height(t), tile, true);
  }
}

void score_keys(const Attend& job, int begin, int end, float* panels) {
  const RowTiles tiles(job.queries_count());
  if (tiles.count == 1 && end - begin <= kShortSpan) fetch_span(job, begin, end);
  for (; end - begin > (kTilePanels - 1) * kPanel; begin += kTilePanels * kPanel) {
    score_panels<kTilePanels>(job, tiles, begin, end, panels);
  }
  for (; begin < end; begin += kPanel) score_panels<1>(job, tiles, begin, end, panels);
}

void softmax(const Attend& job, int query) {
  float* scores = job.scores + query * job.scores_stride + job.begin(query);
  const int n = job.end(query) - job.begin(query);
  if (job.soft_cap != 0) Softmax::cap(scores, n, job.scale, job.soft_cap);
  const float* sink = job.sinks ? job.sinks + query % job.group : nullptr;
  const Softmax steps(maximum(scores, n), job.scale, job.soft_cap, sink);
  job.totals[query] = steps.total(steps.weigh(scores, n));
}

struct Strip {
  int query, begin, end, dimension;
};

// Continues the chains of `Rows` queries and `Vectors` of dimensions over some positions.
template <int Rows, int Vectors, bool Prefetch>
__attribute__((noinline)) void mix_strip(const Attend& job, Strip strip) {
  Vec sums[Rows][Vectors];
  const float* weights[Rows];
  float* out = job.out + strip.query * job.width + strip.dimension;
  const int width = job.width;
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    weights[r] = job.scores + (strip.query + r) * job.scores_stride;
    LOGITD_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = load(out + r * width + v * kLanes);
  }
  const float* values = job.values + strip.dimension;
  const int64_t* offsets = job.offsets;
  _Pragma("GCC unroll 2")
  for (ptrdiff_t position = strip.begin; position < strip.end; ++position) {
    const float* value = values + offsets[position];
    const float* later = values + offsets[position + kOffsetsPadding];
    LOGITD_UNROLL
    for (int v = 0; Prefetch && v < Vectors; v += kPanelVectors) {
      __builtin_prefetch(later + v * kLanes, 0, 2);
    }
    // The shorter side of the tile goes in the inner loop, as its operands stay in registers.
    LOGITD_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) {
      const int r = Rows < Vectors ? i % Rows : i / Vectors;
      const int v = Rows < Vectors ? i / Rows : i % Vectors;
      add_product(sums[r][v], splat(weights[r][position]), load(value + v * kLanes));
    }
  }
  LOGITD_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LOGITD_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + r * width + v * kLanes, sums[r][v]);
  }
}

// Fewer rows leave registers for wider strips.
template <int Rows, int Vectors = (Rows == 1 ? 8 : (Rows <= 3 ? 2 : 1) * kTilePanels * kPanelVectors)>
void mix_strips(const Attend& job, Strip strip, int end_dimension) {
  for (; strip.dimension + Vectors * kLanes <= end_dimension; strip.dimension += Vectors * kLanes) {
    // The first tile brings in the next block for all of them.
    if (strip.query == 0) mix_strip<Rows, Vectors, true>(job, strip);
    else mix_strip<Rows, Vectors, false>(job, strip);
  }
  if constexpr (Vectors > kPanelVectors) mix_strips<Rows, Vectors / 2>(job, strip, end_dimension);
}

void mix_rows(const Attend& job, int rows, Strip strip, int end_dimension) {
  if (strip.begin >= strip.end) return;
  with_constant<kTileRows>(rows, [&](auto height) { mix_strips<height>(job, strip, end_dimension); });
}

// A tile's queries go together over the positions that all of them see, and alone over the
// rest. Masked positions are skipped: multiplying one by zero would let a later NaN through.
void mix_values(const Attend& job, int begin, int end, int begin_dimension, int end_dimension) {
  const RowTiles tiles(job.queries_count());
  for (int block = begin; block < end; block += kOffsetsPadding) {
    const int block_end = lesser(block + kOffsetsPadding, end);
    auto mix = [&](int query, int rows, int from, int to) {
      Strip strip{query, greater(from, block), lesser(to, block_end), begin_dimension};
      mix_rows(job, rows, strip, end_dimension);
    };
    for (int t = 0; t < tiles.count; ++t) {
      const int first = tiles.first(t), last = first + tiles.height(t);
      int from = block, to = block_end;
      for (int row = first / job.group; row * job.group < last; ++row) {
        if (job.window) from = greater(from, job.lengths[row] - job.window);
        to = lesser(to, job.lengths[row]);
      }
      from = lesser(from, to);
      for (int q = first; from > block && q < last; ++q) mix(q, 1, job.begin(q), from);
      mix(first, last - first, from, to);
      for (int q = first; to < block_end && q < last; ++q) {
        mix(q, 1, greater(to, job.begin(q)), job.end(q));
      }
    }
  }
}

}  // namespace
}  // namespace logitd
