#include "graph.h"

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

  void operator()(const op::Embed& op) const { fits(op.out, op.table->depth()); }

  void operator()(const op::Normalise& op) const {
    fits(op.in, op.out.width), fits(op.out, op.in.width);
    require(!op.weight.empty() && op.in.width % op.weight.size() == 0, "a norm does not fit");
    require(op.bias.empty() || op.bias.size() == op.weight.size(), "a bias has the wrong length");
  }

  void operator()(const op::Linear& op) const {
    fits(op.in, op.projection.depth()), fits(op.out, op.projection.outputs());
    require(op.out.width == graph.buffers[op.out.buffer], "a product must fill its buffer");
  }

  void operator()(const op::Activate& op) const {
    fits(op.in, op.out.width), fits(op.out, op.in.width);
    if (op.times) fits(*op.times, op.out.width);
  }

  void operator()(const op::Scale& op) const {
    fits(op.in, op.out.width), fits(op.out, op.in.width);
  }

  void operator()(const op::RopeTable& op) const { fits(op.out, 2 * int(op.frequencies.size())); }

  void operator()(const op::Attention& op) const {
    const Heads& heads = graph.kv_layers.at(op.kv_layer);
    fits(op.queries, heads.queries * heads.size), fits(op.out, op.queries.width);
    fits(op.keys, heads.key_values * heads.size), fits(op.values, op.keys.width);
    if (op.rope) fits(*op.rope, std::min(op.rope->width, heads.size));
    require(op.scale > 0 && op.window >= 0, "attention needs a positive scale and window");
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
  checker.fits(graph.hidden, graph.head->depth());
}

}  // namespace logitd
