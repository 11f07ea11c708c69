#include "network.h"

#include <algorithm>

#include "float_attention.h"
#include "integer_attention.h"
#include "require.h"
#include "rope.h"
#include "scalar.h"

namespace logitd {
namespace {

std::vector<Head::Update> head_updates(const Graph& graph, const PackedWeights& weights) {
  std::vector<Head::Update> found(graph.head_updates.size());
  for (size_t i = 0; i < found.size(); ++i) {
    for (const auto& [down, up, scale, column] : graph.head_updates[i]) {
      found[i] = {weights.table(down), weights.table(up), scale};
    }
  }
  return found;
}

}  // namespace

Network::Network(Graph graph, std::vector<Projection> weights, std::vector<MappedTable> tables,
                 Numerics numerics, std::shared_ptr<Pool> pool)
    : Executor(std::move(graph)),
      weights_(std::move(weights)),
      tables_(std::move(tables)),
      pool_(std::move(pool)),
      head_(pool_, weights_.table(graph_.head), graph_.logit_cap, head_updates(graph_, weights_)),
      experts_(*pool_, weights_),
      low_rank_(*pool_, weights_),
      recurrence_(*pool_, graph_),
      indexer_(*pool_, graph_),
      buffers_(graph_.buffers.size()) {
  const bool integers = numerics.cache == Dtype::Int16;
  require(integers || numerics.cache == Dtype::Float32, "the KV cache holds float32 or int16");
  for (const Heads& heads : graph_.kv_layers) {
    size_t index = 0;
    while (index < attentions_.size() && !(attentions_[index]->heads() == heads)) ++index;
    if (index == attentions_.size()) {
      if (integers) attentions_.push_back(std::make_unique<IntegerAttention>(*pool_, heads));
      else attentions_.push_back(std::make_unique<FloatAttention>(*pool_, heads));
    }
    kv_layers_.push_back({attentions_[index].get(), attentions_[index]->cache().add_layer()});
  }
  for (const Operation& operation : graph_.operations) {
    if (const auto* embed = std::get_if<op::Embed>(&operation)) {
      if (embed->mapped) mapped(embed->table);
      else weights_.table(embed->table);
    } else if (const auto* ngrams = std::get_if<op::EmbedNgrams>(&operation)) {
      mapped(ngrams->table);
    } else if (const auto* by_head = std::get_if<op::LinearByHead>(&operation)) {
      for (MatrixRef matrix : by_head->matrices) {
        weights_.check(matrix);
        require(matrix.outputs % kPanel == 0, "a head's outputs must be whole panels");
      }
    } else if (const auto* low_rank = std::get_if<op::LowRank>(&operation)) {
      for (const auto& updates : low_rank->updates) {
        for (const auto& update : updates) weights_.check(update.down), weights_.check(update.up);
      }
    } else if (const auto* experts = std::get_if<op::Experts>(&operation)) {
      for (MatrixRef matrix : experts->gate_and_up) weights_.check(matrix);
      for (MatrixRef matrix : experts->down) weights_.check(matrix);
    } else if (const auto* linear = std::get_if<op::Linear>(&operation)) {
      weights_.check(linear->matrix);
      for (const Weights& each : weights_[linear->matrix].matrices()) {
        extents_.push_back(each->extent());
      }
    }
  }
  extents_.push_back(weights_.table(graph_.head)->extent());
  if (integers) find_centres();
}

const MappedTable& Network::mapped(MatrixRef table) const {
  const MappedTable& found = tables_.at(table.index);
  require(found.rows() == table.outputs && found.depth() == table.depth,
          "a table was mapped in another shape than the graph's");
  return found;
}

std::vector<float> Network::cached_keys(int kv_layer, int slot) const {
  const auto [attention, layer] = kv_layers_[kv_layer];
  return static_cast<IntegerAttention*>(attention)->cached_keys(layer, slot);
}

void Network::centre_keys(int kv_layer, std::vector<float> centre) {
  const auto [attention, layer] = kv_layers_[kv_layer];
  static_cast<IntegerAttention*>(attention)->centre_keys(layer, std::move(centre));
}

size_t Network::slot_bytes() const {
  size_t bytes = head_.slot_bytes() + recurrence_.slot_bytes() + indexer_.slot_bytes();
  for (const auto& attention : attentions_) bytes += attention->cache().slot_bytes();
  return bytes;
}

void Network::resize(int slots, int states) {
  for (const auto& attention : attentions_) attention->cache().allocate(slots);
  head_.allocate(slots);
  recurrence_.allocate(slots, states);
  indexer_.allocate(slots);
}

Rows Network::at(View view) const {
  const size_t stride = Rows::stride_for(graph_.buffers[view.buffer]);
  return {buffers_[view.buffer].floats() + view.offset, stride};
}

template <class Body>
void Network::each_row(const Body& body) {
  pool_->run_rows(rows(), [&](int row, int) { body(row); });
}

void Network::step(const std::vector<Segment>& segments) {
  StandardArithmetic arithmetic;
  Pool::Step step(*pool_);
  for (size_t i = 0; i < buffers_.size(); ++i) {
    Rows::reserve(buffers_[i], rows(), graph_.buffers[i]);
  }
  int highest_slot = 0;
  for (const Token& token : tokens_) highest_slot = std::max(highest_slot, token.slot);
  for (const auto& attention : attentions_) {
    attention->cache().make_room(highest_slot, *pool_);
    attention->plan(segments);
  }
  segments_ = &segments;
  recurrence_.plan(segments);
  indexer_.plan(segments);
  low_rank_.plan(segments);
  extents_used_ = 0;
  walk([this](const auto& op) { run(op); }, [this](int layer) { begin_layer(layer); });
  const Rows hidden = at(graph_.hidden);
  each_row([&](int row) {
    const Token& token = tokens_[row];
    if (token.slot >= 0) head_.store(token.slot, hidden[row], token.adapter);
  });
  pool_->read_ahead().expect(extents_.data(), int(extents_.size()));
}

void Network::begin_layer(int layer) {
  const Rows stream = at(graph_.stream);
  const size_t width = stream_width();
  const bool is_final = size_t(layer) + 1 == graph_.layer_starts.size();
  int first = 0;
  for (const Segment& segment : *segments_) {
    const int count = segment.length - segment.start;
    const auto copy = [&](Rows from, Rows to) {
      for (int r = 0; r < count; ++r) std::copy_n(from[r], width, to[r]);
    };
    const Rows own{stream[first], stream.stride};
    for (size_t i = 0; i < segment.taps.size(); ++i) {
      if (segment.taps[i] == layer) copy(own, {segment.tapped + i * count * width, width});
    }
    if (segment.lens == layer || (segment.lens >= 0 && is_final)) {
      const Rows kept{lensed_.reserve_floats(rows() * width) + first * width, width};
      is_final ? copy(kept, own) : copy(own, kept);
    }
    first += count;
  }
}

void Network::run(const op::Embed& op) {
  const Rows out = at(op.out);
  each_row([&](int row) {
    const Token& token = tokens_[row];
    const int index = op.by_position ? token.position : token.path[token.position];
    if (op.mapped) mapped(op.table).read_row(index, out[row]);
    else weights_.table(op.table)->read_row(index, out[row]);
    for (int i = 0; i < op.out.width; ++i) out[row][i] *= op.scale;
  });
}

void Network::run(const op::EmbedNgrams& op) {
  const Rows out = at(op.out);
  const MappedTable& table = mapped(op.table);
  each_row([&](int row) {
    const Token& token = tokens_[row];
    float* to = out[row];
    for (const auto& [tokens, modulus, first_row] : op.hashes) {
      uint64_t hash = 0;
      bool ended = false;
      for (int back = 0; back < tokens; ++back) {
        const int position = token.position - back;
        ended = ended || position < 0 || (back > 0 && token.path[position] == op.boundary);
        hash ^= uint64_t(ended ? op.boundary : token.path[position]) * op.multipliers[back];
      }
      table.read_row(first_row + int((int64_t(hash) % modulus + modulus) % modulus), to);
      to += table.depth();
    }
  });
}

void Network::run(const op::Normalise& op) {
  const Rows in = at(op.in), out = at(op.out);
  const int n = int(op.weight.size());
  const float* bias = op.bias.empty() ? nullptr : op.bias.data();
  each_row([&](int row) {
    for (int first = 0; first < op.in.width; first += n) {
      kernels().normalise(in[row] + first, n, op.weight.data(), bias, op.epsilon, op.centred,
                          op.accumulate, out[row] + first);
    }
  });
}

void Network::run(const op::Linear& op) {
  extents_used_ += weights_[op.matrix].matrices().size();
  pool_->read_ahead().expect(&extents_[extents_used_], 1);
  products_.add(weights_[op.matrix], at(op.in), rows(), at(op.out), op.accumulate);
  products_.run(*pool_);
}

void Network::run(const op::LinearByHead& op) {
  const Rows in = at(op.in), out = at(op.out);
  const int heads = int(op.matrices.size()), in_size = op.in_size(), out_size = op.out_size();
  for (int head = 0; head < heads; ++head) {
    const MatrixRef matrix = op.matrices[head];
    const Rows from{in.data + (head + 1) * in_size - matrix.depth, in.stride};
    const Rows to{out.data + (head + 1) * out_size - matrix.outputs, out.stride};
    products_.add(weights_[matrix], from, rows(), to, false);
  }
  products_.run(*pool_);
  each_row([&](int row) {
    for (int head = 0; head < heads; ++head) {
      const int copied = out_size - op.matrices[head].outputs;
      std::copy_n(in[row] + head * in_size, copied, out[row] + head * out_size);
    }
  });
}

void Network::run(const op::LowRank& op) { low_rank_.run(op, at(op.in), at(op.out)); }

void Network::run(const op::Activate& op) {
  const Rows in = at(op.in), out = at(op.out);
  const Rows times = op.times ? at(*op.times) : Rows{nullptr, 0};
  each_row([&](int row) {
    if (op.in.width == op.out.width) {
      return kernels().activate(op.activation, in[row], times[row], op.out.width, out[row]);
    }
    for (int i = 0, n = op.out.width / op.in.width; i < op.in.width; ++i) {
      float factor;
      kernels().activate(op.activation, in[row] + i, nullptr, 1, &factor);
      kernels().scale(times[row] + i * n, n, factor, false, out[row] + i * n);
    }
  });
}

void Network::run(const op::Scale& op) {
  const Rows in = at(op.in), out = at(op.out);
  each_row([&](int row) {
    kernels().scale(in[row], op.out.width, op.factor, op.accumulate, out[row]);
  });
}

void Network::run(const op::Similarity& op) {
  const Rows a = at(op.a), b = at(op.b), out = at(op.out);
  const int n = op.a.width / op.out.width;
  each_row([&](int row) {
    for (int run = 0; run < op.out.width; ++run) {
      double sum = 0;
      for (int i = run * n; i < (run + 1) * n; ++i) sum += double(a[row][i]) * b[row][i];
      const double root = std::sqrt(std::max(std::fabs(sum) / std::sqrt(n), double(op.least)));
      out[row][run] = sum == 0 ? 0 : float(std::copysign(root, sum));
    }
  });
}

void Network::run(const op::ScaleByPosition& op) {
  const Rows x = at(op.x);
  each_row([&](int row) {
    const float factor = position_factor(tokens_[row].position, op.strength, op.period);
    kernels().scale(x[row], op.x.width, factor, false, x[row]);
  });
}

void Network::run(const op::RopeTable& op) {
  const Rows out = at(op.out);
  const int pairs = int(op.frequencies.size());
  each_row([&](int row) {
    const int position = std::max(tokens_[row].position - op.lag, 0);
    for (int i = 0; i < pairs; ++i) {
      write_turn(position, op.frequencies[i], op.amplitude, pairs, i, out[row]);
    }
  });
}

void Network::run(const op::Attention& op) {
  const KvLayer home = kv_layers_[op.kv_layer];
  Attention& attention = *home.attention;
  const Heads& heads = attention.heads();
  const Rows queries = at(op.queries);
  each_row([&](int row) {
    const auto turn = [&](float* first, int count) {
      if (op.rope) rotate(at(*op.rope)[row], op.rope->width / 2, first, count, heads.size);
    };
    turn(queries[row], heads.queries);
    if (!op.keys || tokens_[row].slot < 0) return;
    turn(at(*op.keys)[row], heads.key_values);
    attention.store(home.layer, tokens_[row].slot, at(*op.keys)[row], at(*op.values)[row]);
  });
  const std::vector<Segment>* chosen = nullptr;
  if (const auto& index = op.index) {
    chosen = indexer_.select(
        op, {at(index->queries), at(index->keys), at(*op.rope), at(index->block_rope)});
  }
  // Keys hold their positions already, so a row attends to its chosen ones as to any path.
  if (chosen) attention.plan(*chosen);
  attention.attend(op, home.layer, queries, at(op.out));
  if (chosen) attention.plan(*segments_);
}

void Network::run(const op::Experts& op) {
  experts_.run(op, rows(), at(op.scores), at(op.in), at(op.out));
}

void Network::run(const op::Convolve& op) { recurrence_.convolve(op, at(op.in), at(op.out)); }

void Network::run(const op::LinearAttention& op) {
  recurrence_.attend(op, rows(), {at(op.queries), at(op.keys), at(op.values), at(op.steps),
                                  at(op.betas.value_or(op.steps)), at(op.out)});
}

}  // namespace logitd
