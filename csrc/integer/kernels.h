// The arithmetic of int8 and int16. One source is compiled once for each set of dot products.
//
// Numbers are rounded to integers a block at a time, each block with a scale of its own. A sum of
// their products is exact in any order, and the steps in float32 between sums have a fixed order.
#pragma once

#include "../kernels/kernels.h"

namespace logitd {

// Inputs that share a scale, where weights are rounded at load. Changing it changes the numerics.
constexpr int kIntegerBlock = 256;

constexpr int code_bytes(Dtype products) { return products == Dtype::Int8 ? 1 : 2; }

// A panel of weights that were rounded at load is a run of blocks. Each has a scale for every
// output, and then words of codes as [word][output]. The last block is padded to whole slabs.
constexpr size_t rounded_panel_bytes(Dtype products, int depth) {
  const size_t blocks = round_up(depth, kIntegerBlock) / kIntegerBlock;
  return blocks * kPlaneRowBytes + round_up(depth, kSlab) * code_bytes(products) * kPanel;
}

// What a group of rounded inputs brings besides its codes. A group is the inputs whose weights
// share a scale.
struct GroupTerms {
  int32_t start;  // of its sums. It takes back the bias that makes the weights' codes unsigned
  float scale;
  float sum;  // of the inputs, for the weights' minimum
};

// A rounded row is cut into chunks of `kIntegerBlock` inputs, which hold each group's terms and
// codes. A product's rows lie as [chunk][row], so that a tile reads one run of memory.
constexpr size_t group_bytes(Dtype products, int group) {
  return sizeof(GroupTerms) + group * code_bytes(products);
}
constexpr size_t chunk_bytes(Dtype products, int group) {
  return kIntegerBlock / group * group_bytes(products, group);
}
static inline int group_of(WeightFormat format) {
  return is_quantised(format) ? layout_of(format).group : kIntegerBlock;
}

// A row of weights as a file has it. The stride counts elements.
struct StoredRow {
  const std::byte* data;
  ptrdiff_t stride;
  WeightFormat format;  // of floats
};

// Attention takes positions in runs, and starts its softmax afresh with each stretch. Both count
// from a path's first position. Changing either changes the numerics.
constexpr int kRun = 64, kStretch = 512;
// Beyond it, the bound on a norm could overflow.
constexpr int kLargestHead = 1024;

// The queries of one key-value head, `group` to a row. They lie across the lanes of vectors.
struct Queries {
  int rows, group;
  const int* lengths;  // of each row's path, of which the row is the last
  int size;            // of a head
  int window;          // 0 for none
  float scale;
  float soft_cap;      // 0 for none
  const float* sinks;  // or null: for each of the group, a score that takes weight and has no value
  float* scratch;

  constexpr int lanes() const { return int(round_up(rows * group, kPanel)); }
  constexpr int width() const { return int(round_up(size, kPanel)); }
  // Their codes, scales and bounds, and then room for a run's values or for codes in rows.
  constexpr size_t scratch_floats() const {
    return (width() / 2 + 3) * size_t(lanes()) + size_t(width() / 2) * (kRun + lanes());
  }
  // A softmax so far, as [highest score, total weight, dimensions of the output][lane].
  constexpr size_t softmax_floats() const { return size_t(2 + width()) * lanes(); }
};

// A cached key or value is its codes, padded to a panel, and then its scale.
constexpr int record_floats(int size) { return int(round_up(size, kPanel)) / 2 + 1; }

// Positions of one stretch, from a whole run on, at which some rows' paths have the same slots.
struct KeySpan {
  const float *keys, *values;
  const int64_t* offsets;  // of each position's records
  int first_row, rows, begin, end;
};

struct IntegerKernels {
  // Rounds one output's weights into a panel, in a form that only this build reads, and back.
  void (*pack_row)(StoredRow, int depth, Dtype products, std::byte* panel, int lane);
  void (*widen_row)(const std::byte* panel, Dtype products, int lane, int depth, float* out);

  // Weights whose format is not quantised must be those of `pack_row`. Strides count floats.
  int (*panels_abreast)(int rows, WeightFormat);
  void (*round_row)(const float* in, int depth, WeightFormat, Dtype products, float* out,
                    size_t chunk_stride);
  // `in` is the first row's first chunk, and `in_stride` leads to its next chunk.
  void (*multiply)(const Multiply&, Dtype products);

  void (*round_key_and_value)(const float* key, const float* value, int size, float* key_record,
                              float* value_record);
  // `rows` point to each row's first query of the group, or to where its result goes.
  void (*round_queries)(const Queries&, const float* const* rows);
  void (*begin_softmax)(const Queries&, float* softmax);
  void (*attend)(const Queries&, const KeySpan&, float* softmax);
  void (*merge_softmax)(const Queries&, const float* later, float* softmax);
  void (*finish_softmax)(const Queries&, float* softmax, float* const* rows);
};

}  // namespace logitd
