// The arguments of each kernel, which has the name of its struct. The host and the device both
// compile this file. Pointers are into the device's memory.
#pragma once

#include "../integer/kernels.h"
#include "../spans.h"

#define LOGITD_JOB(Name, threads)             \
  static constexpr const char* kName = #Name; \
  static constexpr int kThreads = threads

namespace logitd::cuda {

constexpr int kWarp = 32;

constexpr int divide_up(size_t n, int step) { return int((n + step - 1) / step); }

// Rows of floats. Those that a product writes begin at multiples of four, and are padded to one.
struct Rows {
  float* data;
  size_t stride;

  constexpr float* operator[](size_t row) const { return data + row * stride; }
};

// Codes that a warp gives the tensor cores at a time, and the floats in a step of a product.
constexpr int kCodeStep = 64, kFloatStep = 16;

// How a row of weights or of inputs lies in memory.
//
// Floats keep their format, and each of their chains is padded to whole steps. Codes of 16 bits lie
// as a plane of their signed high bytes, and then one of their unsigned low bytes.
struct Layout {
  constexpr Layout() = default;
  constexpr Layout(Dtype products, WeightFormat format, int depth)
      : products(products), format(format), depth(depth) {
    if (is_integer(products)) {
      parts = divide_up(depth, kIntegerBlock);
      width = int(round_up(depth, kCodeStep)), bytes = width * code_bytes(products);
    } else {
      const FloatLayout floats(format, products, depth);
      chain = floats.chain, padded_chain = int(round_up(chain, kFloatStep));
      parts = divide_up(depth, chain);
      width = parts * padded_chain, bytes = width * floats.size;
    }
  }

  Dtype products = Dtype::Float32;
  WeightFormat format = WeightFormat::Float32;  // of the floats, or of what was rounded
  int depth = 0, width = 0, bytes = 0;
  int parts = 0;  // chains, or blocks that have a scale
  int chain = 0, padded_chain = 0;
};

// Rows that are ready to be multiplied.
struct Operand {
  std::byte* data;
  float* scales;
  Layout layout;

  constexpr std::byte* row(size_t index) const { return data + index * layout.bytes; }
  constexpr float* scales_of(size_t index) const { return scales + index * layout.parts; }
  constexpr Operand from(size_t index) const {
    return {row(index), scales ? scales_of(index) : nullptr, layout};
  }
};

struct Matrix {
  Operand weights;
  const float* bias;  // or null. It is padded as outputs are
};

// Below, the first axis of a grid is the rows, unless a comment says otherwise.

// Rows of floats in the format of `to`, which become those of an operand.
struct Preparing {
  const std::byte* from;
  size_t stride;
  const int32_t* sources;  // of each row, or null if they are in order
  const float* centre;     // to subtract first, or null
  bool are_weights;
  Operand to;
};
struct PadRows : Preparing {
  LOGITD_JOB(PadRows, 256);
};
struct RoundRows : Preparing {
  LOGITD_JOB(RoundRows, 128);  // a warp for each block
};

struct Embed {
  LOGITD_JOB(Embed, 128);  // a warp for each `kIntegerBlock` columns
  Operand table;
  const int32_t* indices;
  float scale;
  Rows out;
};

// Some consecutive rows that go through one of several matrices. It may have none.
struct Tile {
  int matrix, first, rows;
};

// The grid has tiles of `kRows`, and then runs of `kOutputs`.
struct Product {
  Operand in;
  int rows, outputs;
  Matrix matrix;
  const Tile* tiles;  // or null, if all rows go through that matrix
  const Matrix* matrices;
  Rows out;
  bool accumulate;
};
struct MultiplyFewFloats : Product {
  LOGITD_JOB(MultiplyFewFloats, 128);
  static constexpr int kRows = 4, kOutputs = 16;
};
struct MultiplyFloats : Product {
  LOGITD_JOB(MultiplyFloats, 128);
  static constexpr int kRows = 64, kOutputs = 128;
};
struct MultiplyFewIntegers : Product {
  LOGITD_JOB(MultiplyFewIntegers, 256);
  static constexpr int kRows = 8, kOutputs = 16;
};
struct MultiplyInt8 : Product {
  LOGITD_JOB(MultiplyInt8, 256);
  static constexpr int kRows = 128, kOutputs = 128;
};
struct MultiplyInt16 : Product {
  LOGITD_JOB(MultiplyInt16, 256);
  static constexpr int kRows = 64, kOutputs = 128;
};

// A block takes whole runs of a row, as many as it has room for.
struct Normalise {
  LOGITD_JOB(Normalise, 256);
  static constexpr int kWidest = 8192, kMostRuns = 32;
  Rows in, out;
  int width, run, block_runs;
  const float *weight, *bias;
  float epsilon;
  bool centred, accumulate;
};

// These have a thread for each column.
struct CopyRows {
  LOGITD_JOB(CopyRows, 256);
  Rows in, out;
  int width;
  const int32_t *sources, *targets;  // either may be null. A negative target is left out
};

struct Activate {
  LOGITD_JOB(Activate, 256);
  Rows in, times, out;  // `times` may be null
  int width, run;       // a column of `in` applies to so many
  Activation activation;
  float slope, limit;  // of a clamped SwiGLU, if the slope is not 0
};

struct Scale {
  LOGITD_JOB(Scale, 256);
  Rows in, out;
  int width;
  float factor;
  bool accumulate;
  const int32_t* positions;  // if not null, the factor is the strength of a `ScaleByPosition`
  int period;
};

struct RopeTable {
  LOGITD_JOB(RopeTable, 64);
  const int32_t* positions;
  const float* frequencies;
  int pairs, lag;
  float amplitude;
  Rows out;
};

// A record is one head of a key, a value or a query: floats, or 16-bit codes and a scale.
struct Records {
  std::byte* data;
  float* scales;
  int width;

  float* floats(size_t index) const { return reinterpret_cast<float*>(data) + index * width; }
  constexpr std::byte* codes(size_t index) const { return data + index * 2 * width; }
};

// One layer's records, as [head][slot], and a step's queries as [row][head].
struct HeadRecords {
  int heads, key_heads, size;
  size_t capacity;
  Records keys, values, queries;
  float scale, soft_cap;

  constexpr int group() const { return heads / key_heads; }
};

// Applies RoPE and writes records. A warp takes a head of queries, or one of keys with its values.
struct StoreHeads : HeadRecords {
  LOGITD_JOB(StoreHeads, 128);
  Rows new_queries, new_keys, new_values, rope;  // all but the first may be null
  int pairs;
  const int32_t* slots;
  const float* centre;  // of the keys, or null
};

// The queries of one key-value head that a block takes.
constexpr int kTaskQueries = 64;

// Some consecutive bundles of an `AttentionPlan`. Each of their queries has a row of `work`.
struct Attending : HeadRecords {
  const int32_t* slots;
  const int *rows, *lengths;
  const Span* spans;
  const Bundle* bundles;
  int first_row;  // of the first bundle
  int window;
  const float* sinks;  // or null
  Rows work, out;
};
// On floats, a row of work has a score for each position, and last their weights' total. The
// first axis of these grids is the bundles, or where there is no other, the queries.
struct ScoreKeys : Attending {
  LOGITD_JOB(ScoreKeys, 256);  // then key heads, and runs of `kRun` positions
};
struct WeighScores : Attending {
  LOGITD_JOB(WeighScores, 128);
};
struct MixValues : Attending {
  LOGITD_JOB(MixValues, 256);  // then key heads, and runs of `kDimensions`
  static constexpr int kDimensions = 64;
};
// On integers, it has each stretch's highest score, total weight and output.
struct AttendIntegers : Attending {
  LOGITD_JOB(AttendIntegers, 128);  // then runs of `kDimensions` of each key head, and stretches
  static constexpr int kDimensions = 128;
};
struct MergeStretches : Attending {
  LOGITD_JOB(MergeStretches, 64);
};

// A row's choices lie together, the best first.
struct Choice {
  int expert;
  float weight;
  int place;  // its row among those that are grouped by expert
};

struct Route {
  LOGITD_JOB(Route, 128);
  Rows scores;
  const float* scales;
  int experts, per_row;
  bool renormalise;
  Choice* choices;
};

// One block gives each choice its place, and cuts each expert's rows into tiles.
struct GroupChoices {
  LOGITD_JOB(GroupChoices, 256);
  static constexpr int kMostExperts = 2048;
  Choice* choices;
  int count, experts, per_row;
  int32_t* sources;  // the row of each place
  Tile* tiles;
  int tile_rows, tile_count;
};

struct AddExperts {
  LOGITD_JOB(AddExperts, 256);
  const Choice* choices;
  int per_row, width;
  Rows grouped, out;
  bool accumulate;
};

// The recurrent state that a row starts from, and the one that keeps its result, if not negative.
struct Carry {
  static constexpr int kZeros = -1, kRowBefore = -2;
  int from, to;
};

// A step's rows, in runs that share no state. Those are the first axis of the grid.
struct Carrying {
  const Carry* carries;
  const int* starts;  // of each run, and then the end
  Rows states;        // from this operation's part of each on
};

// With `earlier`, each row is a run of its own, and finds the inputs before it by their slots.
struct Convolve : Carrying {
  LOGITD_JOB(Convolve, 64);
  static constexpr int kMostPast = 7;
  const float *weights, *bias;
  int width, past;
  Rows in, out;
  const int32_t* earlier;  // `kMostPast` for each row, the latest first, or negative
  Rows stored;
};

// Writes each head's decay, and after those, how much each learns.
struct FindGates {
  LOGITD_JOB(FindGates, 64);
  Rows steps, betas;  // the second may be null
  const float *step_biases, *log_rates;
  int heads;
  float most_beta;
  Rows out;
};

// A thread has one column of one head's state.
struct Recur : Carrying {
  LOGITD_JOB(Recur, kWarp);  // then runs of columns, and heads
  static constexpr int kLargestKey = 256;
  Rows queries, keys, values, gates, out;
  int heads, group, key_size, value_size;
  bool recalls;
  const float* skips;  // or null
};

// The rest take rows of logits.
struct Logits {
  Rows logits;
  int size;
  double* totals;  // their log-sum-exps
};

// Caps the logits in place, and writes their totals unless that is null.
struct FinishLogits : Logits {
  LOGITD_JOB(FinishLogits, 512);
  float cap;
};

struct WriteLogprobs : Logits {
  LOGITD_JOB(WriteLogprobs, 256);
  Rows out;
};

struct SelectTop : Logits {
  LOGITD_JOB(SelectTop, 256);
  int k;
  int32_t* top_ids;
  float* top_logprobs;
  uint64_t* candidates;
  size_t capacity;  // of each row's candidates: a power of two, and at least `most_candidates`

  constexpr int most_candidates() const {
    return k > kThreads ? size : k * divide_up(size, kThreads);
  }
};

struct Diverge : Logits {
  LOGITD_JOB(Diverge, 512);
  Logits reference;
  float* nats;
};

struct Measure {
  LOGITD_JOB(Measure, 512);
  Rows logprobs, members;
  int size, id_count, set_count;
  const int32_t *tokens, *ids, *set_ids, *set_ends;
  float *token_logprobs, *entropy, *variance, *id_logprobs, *log_masses;
  int32_t* ranks;
};

}  // namespace logitd::cuda
