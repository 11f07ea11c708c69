// A model as data: its buffers, the state that its layers keep, and its operations in order.
//
// Python builds a graph at load. It says nothing of threads or memory, which are the executor's.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "matrix.h"

namespace logitd {

// Some columns of a buffer, which has a row for each token of a step.
struct View {
  int buffer, offset, width;
};

struct Heads {
  int queries, key_values, size;

  int group() const { return queries / key_values; }
  int padded_size() const { return int(round_up(size, kPanel)); }
  bool operator==(const Heads& other) const {
    return queries == other.queries && key_values == other.key_values && size == other.size;
  }
};

// With `accumulate`, an operation adds its result to `out`.
namespace op {

// The table's row for each token, or for its position, times `scale`.
struct Embed {
  Weights table;
  bool by_position;
  float scale;
  View out;
};

// Normalises each run of weight.size() columns on its own: RMSNorm, or LayerNorm if `centred`.
struct Normalise {
  std::vector<float> weight;
  std::vector<float> bias;  // may be empty
  float epsilon;
  bool centred;
  View in, out;
  bool accumulate;
};

// `out` is a whole buffer.
struct Linear {
  Projection projection;
  View in, out;
  bool accumulate;
};

// activation(in) * times.
struct Activate {
  Activation activation;
  View in;
  std::optional<View> times;
  View out;
};

struct Scale {
  float factor;
  View in, out;
  bool accumulate;
};

// The cosines, then the sines, by which RoPE turns each position.
struct RopeTable {
  std::vector<float> frequencies;
  float amplitude;
  View out;
};

// Applies RoPE in place, stores the keys and values in a layer of the KV cache, and attends to it.
struct Attention {
  int kv_layer;
  View queries, keys, values;
  std::optional<View> rope;  // pairs dimension i with i + half of its width
  float scale;
  int window;      // 0 for none
  float soft_cap;  // 0 for none
  View out;
};

}  // namespace op

using Operation = std::variant<op::Embed, op::Normalise, op::Linear, op::Activate, op::Scale,
                               op::RopeTable, op::Attention>;

struct Graph {
  std::vector<int> buffers;  // their widths
  std::vector<Heads> kv_layers;
  std::vector<Operation> operations;
  View hidden;  // kept for each token, and multiplied by the head on demand
  Weights head;
  float logit_cap;  // 0 for none
};

// Throws unless every operation's operands exist and fit each other.
void check(const Graph& graph);

}  // namespace logitd
