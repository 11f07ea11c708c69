#include "graph.h"

#include <algorithm>

#include "require.h"

namespace logitd {
namespace {

struct Checker {
  const Graph& graph;

  void fits(View view, int width) const {
    require(view.offset >= 0 && view.offset + view.width <= graph.buffers.at(view.buffer),
            "a view is outside its buffer");
    require(width > 0 && view.width == width, "a tensor's shape does not fit the config");
  }

  void operator()(const op::Embed& op) const { fits(op.out, op.table.depth); }

  void operator()(const op::EmbedNgrams& op) const {
    fits(op.out, int(op.hashes.size()) * op.table.depth);
    for (const auto& [tokens, modulus, first_row] : op.hashes) {
      require(0 < tokens && size_t(tokens) <= op.multipliers.size(), "a hash lacks a multiplier");
      require(modulus > 0 && 0 <= first_row && first_row <= op.table.outputs - modulus,
              "a hash of n-grams reaches outside its table");
    }
  }

  void operator()(const op::Normalise& op) const {
    fits(op.in, op.out.width), fits(op.out, op.in.width);
    require(!op.weight.empty() && op.in.width % op.weight.size() == 0, "a norm does not fit");
    require(op.bias.empty() || op.bias.size() == op.weight.size(), "a bias has the wrong length");
  }

  void operator()(const op::Linear& op) const {
    fits(op.in, op.matrix.depth), fits(op.out, op.matrix.outputs);
    require(op.out.width == graph.buffers[op.out.buffer], "a product must fill its buffer");
  }

  void operator()(const op::LinearByHead& op) const {
    const int heads = int(op.matrices.size());
    require(heads > 0 && op.in.buffer != op.out.buffer, "a product cannot work in place");
    fits(op.in, heads * op.in_size()), fits(op.out, heads * op.out_size());
    for (const MatrixRef& matrix : op.matrices) {
      const int copied = op.out_size() - matrix.outputs;
      require(0 <= copied && copied + matrix.depth <= op.in_size(), "a matrix exceeds its head");
    }
  }

  void operator()(const op::LowRank& op) const {
    fits(op.out, op.out.width);
    for (const auto& updates : op.updates) {
      for (const auto& [down, up, scale, column] : updates) {
        fits(op.in, down.depth);
        require(up.depth == down.outputs && 0 <= column &&
                    column + up.outputs <= op.out.width,
                "an adapter does not fit its layer");
      }
    }
  }

  void operator()(const op::Activate& op) const {
    const View wide = op.times.value_or(op.in);
    fits(wide, op.out.width), fits(op.out, wide.width);
    fits(op.in, op.in.width);
    require(op.out.width % op.in.width == 0, "a gate does not fit what it multiplies");
  }

  void operator()(const op::Similarity& op) const {
    fits(op.a, op.b.width), fits(op.b, op.a.width), fits(op.out, op.out.width);
    require(op.a.width % op.out.width == 0, "a similarity does not fit its inputs");
  }

  void operator()(const op::Scale& op) const {
    fits(op.in, op.out.width), fits(op.out, op.in.width);
  }

  void operator()(const op::ScaleByPosition& op) const {
    fits(op.x, op.x.width);
    require(op.period > 0, "a period must be positive");
  }

  void operator()(const op::RopeTable& op) const { fits(op.out, 2 * int(op.frequencies.size())); }

  void operator()(const op::Attention& op) const {
    const Heads& heads = graph.kv_layers.at(op.kv_layer);
    fits(op.queries, heads.queries * heads.size), fits(op.out, op.queries.width);
    if (op.keys) {
      fits(*op.keys, heads.key_values * heads.size), fits(op.values.value(), op.keys->width);
    }
    require(op.sinks.empty() || int(op.sinks.size()) == heads.queries, "each head needs a sink");
    if (op.rope) fits(*op.rope, std::min(op.rope->width, heads.size));
    require(op.scale > 0 && op.window >= 0, "attention needs a positive scale and window");
    if (!op.index) return;
    const op::Index& index = *op.index;
    require(op.keys && op.rope && !op.window, "an index needs keys and RoPE, and no window");
    fits(index.keys, int(index.key_norm.size()));
    fits(index.queries, index.heads() * index.keys.width);
    fits(index.block_rope, op.rope->width);
    require(op.rope->width <= index.keys.width, "RoPE turns more than the index's heads");
    require(index.block > 0 && index.budget > 0 && index.budget < (1 << 24) / index.block,
            "an index's budget is out of range");
  }

  void operator()(const op::Experts& op) const {
    const size_t count = op.down.size();
    require(0 < op.per_token && size_t(op.per_token) <= count, "there are too few experts");
    require(op.gate_and_up.size() == count && op.scales.size() == count, "an expert is incomplete");
    fits(op.scores, int(count)), fits(op.out, op.in.width);
    const int inner = op.down[0].depth;
    for (size_t i = 0; i < count; ++i) {
      fits(op.in, op.gate_and_up[i].depth), fits(op.out, op.down[i].outputs);
      require(op.down[i].depth == inner && op.gate_and_up[i].outputs == (1 + op.gated()) * inner,
              "the experts differ in width");
    }
    require(op.gated() || std::holds_alternative<Activation>(op.activation), "SwiGLU needs a gate");
    if (!op.sigmoid) return;
    const auto& [biases, groups, chosen, epsilon] = *op.sigmoid;
    require(biases.size() == count, "each expert needs a bias");
    require(0 < chosen && chosen <= groups && count % groups == 0 &&
                size_t(op.per_token) <= count / groups * chosen,
            "the groups of experts do not fit their number");
  }

  void operator()(const op::Convolve& op) const {
    fits(op.in, op.out.width), fits(op.out, op.in.width);
    require(op.in.buffer != op.out.buffer, "a convolution cannot work in place");
    require(op.taps() > 0 && (op.bias.empty() || int(op.bias.size()) == op.in.width),
            "a convolution's weights do not fit");
  }

  void operator()(const op::LinearAttention& op) const {
    fits(op.steps, int(op.log_rates.size())), fits(op.betas.value_or(op.steps), op.steps.width);
    require(op.skips.empty() || op.skips.size() == op.log_rates.size(), "each head needs a skip");
    fits(op.queries, op.keys.width), fits(op.keys, op.queries.width);
    fits(op.values, op.heads() * op.value_size()), fits(op.out, op.values.width);
    require(op.key_size > 0 && op.keys.width % op.key_size == 0 &&
                op.heads() % (op.keys.width / op.key_size) == 0,
            "the value heads are not a multiple of the key heads");
    require(op.step_biases.size() == op.log_rates.size(), "each head needs a bias");
  }
};

}  // namespace

void check(const Graph& graph) {
  for (const Heads& heads : graph.kv_layers) {
    require(heads.key_values > 0 && heads.size > 0 && heads.queries % heads.key_values == 0,
            "the query heads are not a multiple of the key-value heads");
  }
  const Checker checker{graph};
  for (const Operation& operation : graph.operations) std::visit(checker, operation);
  checker.fits(graph.hidden, graph.head.depth);
  int before = 0;
  for (int start : graph.layer_starts) {
    checker.fits(graph.stream, graph.stream.width);
    require(before <= start && size_t(start) <= graph.operations.size(), "layers are out of order");
    before = start;
  }
  for (const auto& updates : graph.head_updates) {
    for (const auto& [down, up, scale, column] : updates) {
      require(updates.size() == 1 && down.depth == graph.head.depth && up.depth == down.outputs &&
                  up.outputs == graph.head.outputs,
              "an adapter does not fit the head");
    }
  }
}

}  // namespace logitd
