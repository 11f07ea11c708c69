// The arithmetic of the cpu backend. One source is compiled once for each instruction set.
//
// Every build gives the same bits, for any batch and any split between threads, because each
// output is one fixed sequence of IEEE operations. Vectors run across outputs. Where a sum needs
// lanes there are eight, whatever the width of the machine's registers.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../activation.h"
#include "formats.h"

namespace logitd {

// Entries that must be readable past the end of `Attend::offsets`, for prefetching.
constexpr int kOffsetsPadding = 64;

constexpr size_t round_up(size_t n, size_t step) { return (n + step - 1) / step * step; }

// out[r][c] (+)= bias[c] + sum over k of in[r][k] * weight[c][k], for some whole panels.
struct Multiply {
  const float* in;
  size_t in_stride;
  int rows;
  int depth;
  const std::byte* weights;
  WeightFormat format;
  int panels;
  size_t panel_step;  // 1 for consecutive panels
  const float* bias;  // or null
  bool accumulate;
  float* out;
  size_t out_stride;
};

// Queries of one key-value head, `group` to a row. The rows' paths agree wherever keys are read.
struct Attend {
  const float* keys;
  const float* values;
  const int64_t* offsets;  // of each position's key in `keys`, and value in `values`
  int width;               // of a head, padded to whole panels
  const int* lengths;      // of each row's path, of which the row is the last
  int rows;
  int group;
  int window;  // 0 for none
  float scale;
  float soft_cap;  // 0 for none
  const float* sinks;  // or null: for each of the group, a score that takes weight and has no value
  const float* queries;
  float* scores;  // a row for each query, indexed by position
  size_t scores_stride;
  float* totals;  // of each query's weights
  float* out;     // unnormalised

  int queries_count() const { return rows * group; }
  int end(int query) const { return lengths[query / group]; }
  int begin(int query) const { return window && end(query) > window ? end(query) - window : 0; }
};

// One token's step of the gated delta rule, on `kDeltaColumns` columns of one head's state:
// state = decay * state + key x (beta * (value - decay * key . state)), and out = query . state.
constexpr int kDeltaColumns = 32;
struct DeltaStep {
  const float* before;  // the state, as [key_size][kDeltaColumns]
  float* after;         // may be the same place
  int key_size;
  int columns;  // those in use
  const float *query, *key, *value;
  float decay, beta;
  bool recalls;  // without that, as in Mamba 2, the value is written whatever the state holds
  float* out;
};

// Of the logprob of a token that is drawn from a distribution: the negated mean, and the variance.
struct Moments {
  float entropy, variance;
};

struct IntegerKernels;

struct Kernels {
  const char* name;
  // A product of many rows is best cut at multiples of these.
  int tile_rows, tile_panels;
  // How many panels a product of so few rows reads side by side; 1 if the rows are many.
  int (*panels_abreast)(int rows, WeightFormat);
  // Rows that are rounded, or whose weights need their sums, must be ones that `prepare_row` wrote.
  void (*multiply)(const Multiply&);
  void (*multiply_rounded)(const Multiply&);
  void (*prepare_row)(const float* in, int depth, WeightFormat, Dtype products, float* out);
  bool has_bfloat16_instructions;
  void (*widen_row)(const std::byte* panel, WeightFormat, Dtype products, int lane, int depth,
                    float* out);

  // Attention's three passes. The first writes whole panels of scores, and may be split by
  // position. The last continues the chains in `out`, and may be split by dimension.
  void (*score_keys)(const Attend&, int begin, int end, float* scratch);
  void (*softmax)(const Attend&, int query);
  void (*mix_values)(const Attend&, int begin, int end, int begin_dimension, int end_dimension);

  void (*normalise)(const float* in, int n, const float* weight, const float* bias, float epsilon,
                    bool centred, bool accumulate, float* out);
  void (*activate)(Activation, const float* in, const float* times, int n, float* out);
  // gpt-oss's SwiGLU: g * sigmoid(slope * g) * (u + 1), where g and u are clamped to the limit.
  void (*clamped_swiglu)(const float* gate, const float* up, int n, float slope, float limit,
                         float* out);
  void (*scale)(const float* in, int n, float factor, bool accumulate, float* out);
  void (*soft_cap)(float* x, int n, float cap);

  // out += a * b, rounded once.
  void (*add_products)(const float* a, const float* b, int n, float* out);
  void (*delta_step)(const DeltaStep&);

  float (*maximum)(const float* x, int n);
  // Sums exp((x - shift) / divisor), and stores the terms if `out` is not null.
  double (*exponentials)(const float* x, int n, float shift, float divisor, float* out);
  // KL(softmax(from) || softmax(to)) in nats, given each row's log-sum-exp.
  double (*divergence)(const float* from, double from_total, const float* to, double to_total,
                       int n);
  Moments (*moments)(const float* logprobs, int n);
  void (*subtract)(const float* x, int n, double amount, float* out);
  // Writes the indices in [begin, end) whose value is above the threshold, and counts them.
  int (*find_above)(const float* x, int begin, int end, float threshold, int32_t* out);

  // For the benchmark's measure of the machine's limits. Each returns a value to keep it alive.
  float (*burn)(int64_t rounds);
  float (*stream)(const float* x, size_t n);

  // Those of int8 and int16, which isa.cpp pairs with these.
  const IntegerKernels* integers = nullptr;
};

constexpr int kBurnFlopsPerRound = 12 * 16 * 2;

// The best build that this processor runs rightly, or the one that LOGITD_ISA names.
const Kernels& kernels();

}  // namespace logitd
