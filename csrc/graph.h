// A model as data: its buffers, the state that its layers keep, and its operations in order.
//
// Python builds a graph at load. It says nothing of threads, memory or rounding, which are the
// executor's, so it includes none of an executor's headers.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "activation.h"

namespace logitd {

// Some columns of a buffer, which has a row for each token of a step.
struct View {
  int buffer, offset, width;
};

// A weight matrix with its bias. `index` is its place in the list of descriptions that comes with
// the graph, from which the executor packs it.
struct MatrixRef {
  int index, outputs, depth;
};

struct Heads {
  int queries, key_values, size;

  int group() const { return queries / key_values; }
  bool operator==(const Heads& other) const {
    return queries == other.queries && key_values == other.key_values && size == other.size;
  }
};

struct ClampedSwiglu {
  float slope, limit;
};

// With `accumulate`, an operation adds its result to `out`.
namespace op {

// The table's row for each token, or for its position, times `scale`.
struct Embed {
  MatrixRef table;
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
  MatrixRef matrix;
  View in, out;
  bool accumulate;
};

// LoRA. On the rows of each adapter, adds scale * up(down(in)) to `out`, from `column` on.
struct LowRank {
  struct Update {
    MatrixRef down, up;
    float scale;
    int column;
  };
  std::vector<std::vector<Update>> updates;  // of each adapter, from number 1 on
  View in, out;
};

// activation(in) * times. If `in` has one column, it applies to all those of `times`.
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

// Multiplies by 1 + strength * log(1 + floor(position / period)), in place.
struct ScaleByPosition {
  float strength;
  int period;
  View x;
};

// The cosines, then the sines, by which RoPE turns each position.
struct RopeTable {
  std::vector<float> frequencies;
  float amplitude;
  View out;
};

// Applies RoPE in place, stores the keys and values in a layer of the KV cache, and attends to it.
// Without keys and values of its own, it attends to those that an earlier operation stored there.
struct Attention {
  int kv_layer;
  View queries;
  std::optional<View> keys, values;
  std::optional<View> rope;  // pairs dimension i with i + half of its width
  float scale;
  int window;      // 0 for none
  float soft_cap;  // 0 for none
  std::vector<float> sinks;  // empty, or a score for each query head, which takes weight from all
  View out;
};

// Sends each row through the `per_token` gated MLPs with the highest scores, and adds up their
// results, weighted by the softmax of those scores.
struct Experts {
  std::vector<MatrixRef> gate_and_up, down;
  std::vector<float> scales;  // of each one's weight
  std::variant<Activation, ClampedSwiglu> activation;
  int per_token;
  bool renormalise;  // the softmax is over the chosen alone
  View scores, in, out;
  bool accumulate;
};

// Each column is convolved with its own last few inputs. If `by_token`, each token stores its
// input; otherwise the last taps - 1 are part of the recurrent state.
struct Convolve {
  std::vector<float> weights;  // [tap][column], the oldest first
  std::vector<float> bias;     // may be empty
  bool by_token;
  View in, out;

  int taps() const { return int(weights.size()) / in.width; }
};

// The gated delta rule. Each value head keeps a matrix in the recurrent state, which
// decays by exp(-exp(log_rates) * softplus(steps + step_biases)) and learns at sigmoid(betas).
struct DeltaRule {
  int key_size;
  std::vector<float> log_rates, step_biases;
  View queries, keys, values;
  View steps, betas;  // overwritten
  View out;

  int heads() const { return betas.width; }
  int value_size() const { return values.width / heads(); }
};

}  // namespace op

using Operation = std::variant<op::Embed, op::Normalise, op::Linear, op::Activate, op::Scale,
                               op::ScaleByPosition, op::RopeTable, op::Attention, op::Experts,
                               op::Convolve, op::DeltaRule, op::LowRank>;

struct Graph {
  std::vector<int> buffers;  // their widths
  std::vector<Heads> kv_layers;
  std::vector<Operation> operations;
  View hidden;  // kept for each token, and multiplied by the head on demand
  MatrixRef head;
  float logit_cap;  // 0 for none
};

// Throws unless every operation's operands exist and fit each other.
void check(const Graph& graph);

}  // namespace logitd
