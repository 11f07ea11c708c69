// A model as data: its buffers, the state that its layers keep, and its operations in order.
//
// Python builds a graph at load. It says nothing of threads, memory or rounding, which are the
// executor's, so it includes none of an executor's headers.
#pragma once

#include <cstdint>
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

// Experts weigh the sigmoids of their scores, and are chosen by those plus `biases`. They come only
// from the `chosen_groups` of equal groups whose two best add up highest.
struct SigmoidRouting {
  std::vector<float> biases;
  int groups, chosen_groups;
  float epsilon;  // added to the sum by which weights are renormalised
};

// With `accumulate`, an operation adds its result to `out`.
namespace op {

// The table's row for each token, or for its position, times `scale`.
struct Embed {
  MatrixRef table;
  bool by_position;
  float scale;
  View out;
  bool mapped = false;  // the table is among those that stay on disk
};

// The rows that hashes of the latest few tokens pick, side by side. A hash is the exclusive or of
// each token times its multiplier.
struct EmbedNgrams {
  struct Hash {
    int tokens, modulus, first_row;
  };
  MatrixRef table;                   // among those that stay on disk
  std::vector<int64_t> multipliers;  // the latest token's first
  std::vector<Hash> hashes;
  int boundary;  // an earlier token that stands for all before it too, and for those before the start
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

// A matrix for each head, from the last columns of that head of `in` to the last of its `out`.
// Any columns of `out` before those are copied from the start of the head.
struct LinearByHead {
  std::vector<MatrixRef> matrices;
  View in, out;

  int in_size() const { return in.width / int(matrices.size()); }
  int out_size() const { return out.width / int(matrices.size()); }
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

// activation(in) * times. If `in` is narrower, each of its columns applies to a run of `times`.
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

// For each of `out`'s columns, s is the product of a run of n columns of `a` and `b`, over the
// root of n. The result is sign(s) * sqrt(max(|s|, least)).
struct Similarity {
  float least;
  View a, b, out;
};

// Multiplies by 1 + strength * log(1 + floor(position / period)), in place.
struct ScaleByPosition {
  float strength;
  int period;
  View x;
};

// The cosines, then the sines, by which RoPE turns the position that is `lag` before each.
struct RopeTable {
  std::vector<float> frequencies;
  float amplitude;
  int lag;
  View out;
};

// Limits attention to the `budget` best whole blocks of positions, and those after the last block.
// A block's key is the mean of its tokens', normalised, and turned as its first position is.
struct Index {
  int block, budget;
  View queries;  // heads of the keys' size, which the attention's own RoPE turns
  View keys;
  std::vector<float> key_norm;
  float epsilon;
  View block_rope;

  int heads() const { return queries.width / keys.width; }
  int most_positions() const { return (budget + 1) * block - 1; }
};

// Applies RoPE, stores the keys and values in a layer of the KV cache, and attends to it. Without
// keys and values of its own, it attends to those that an earlier operation stored there. It may
// overwrite the queries and the keys.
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
  std::optional<Index> index = {};
};

// Sends each row through the `per_token` MLPs with the highest scores, and adds up their results,
// weighted by the softmax of those scores unless the routing is by sigmoids.
struct Experts {
  std::vector<MatrixRef> gate_and_up, down;  // the first has half the outputs if there is no gate
  std::vector<float> scales;  // of each one's weight
  std::variant<Activation, ClampedSwiglu> activation;
  int per_token;
  bool renormalise;  // the weights of the chosen sum to one
  View scores;       // may be overwritten
  View in, out;
  bool accumulate;
  std::optional<SigmoidRouting> sigmoid = {};

  bool gated() const { return gate_and_up[0].outputs != down[0].depth; }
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

// Each value head keeps a matrix in the recurrent state, which decays by
// exp(-exp(log_rates) * step), where step = softplus(steps + step_biases).
//
// With `betas` it learns by the gated delta rule, at most_beta * sigmoid(betas). Without, it is
// Mamba 2: it adds step * key x value, and the result gets skips * value too.
struct LinearAttention {
  int key_size;
  std::vector<float> log_rates, step_biases;
  View queries, keys, values, steps;
  std::optional<View> betas;
  float most_beta;
  std::vector<float> skips;  // may be empty
  View out;

  int heads() const { return steps.width; }
  int value_size() const { return values.width / heads(); }
};

}  // namespace op

using Operation =
    std::variant<op::Embed, op::EmbedNgrams, op::Normalise, op::Linear, op::LinearByHead,
                 op::LowRank, op::Activate, op::Scale, op::Similarity, op::ScaleByPosition,
                 op::RopeTable, op::Attention, op::Experts, op::Convolve, op::LinearAttention>;

struct Graph {
  std::vector<int> buffers;  // their widths
  std::vector<Heads> kv_layers;
  std::vector<Operation> operations;
  View hidden;  // kept for each token, and multiplied by the head on demand
  MatrixRef head;
  float logit_cap;  // 0 for none
  std::vector<std::vector<op::LowRank::Update>> head_updates = {};  // of each adapter, one at most
  // The residual stream, and the number of operations before each layer and before the final norm.
  View stream = {};
  std::vector<int> layer_starts = {};
};

// Throws unless every operation's operands exist and fit each other.
void check(const Graph& graph);

}  // namespace logitd
