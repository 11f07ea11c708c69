#include "network.h"

#include <algorithm>

#include "../require.h"

namespace logitd::cuda {
namespace {

struct Lack {
  const Graph& graph;

  const char* operator()(const op::EmbedNgrams&) const { return "embeddings of n-grams"; }
  const char* operator()(const op::Similarity&) const { return "embeddings of n-grams"; }
  const char* operator()(const op::LinearByHead&) const { return "latent attention"; }
  const char* operator()(const op::LowRank&) const { return "adapters"; }
  const char* operator()(const op::Normalise& op) const {
    return op.weight.size() > Normalise::kWidest ? "a norm of over 8,192 columns" : nullptr;
  }
  const char* operator()(const op::Attention& op) const {
    const Heads& heads = graph.kv_layers.at(op.kv_layer);
    if (op.index) return "attention to indexed blocks";
    if (heads.size > kLargestHead) return "a head of over 1,024 dimensions";
    return heads.queries > kTaskQueries * heads.key_values ? "over 64 heads to a key" : nullptr;
  }
  const char* operator()(const op::Experts& op) const {
    if (op.sigmoid) return "experts that are routed by sigmoids";
    return op.down.size() > GroupChoices::kMostExperts ? "over 2,048 experts" : nullptr;
  }
  const char* operator()(const op::Convolve& op) const {
    return op.taps() > Convolve::kMostPast + 1 ? "a convolution of over 8 tokens" : nullptr;
  }
  const char* operator()(const op::LinearAttention& op) const {
    return op.key_size > Recur::kLargestKey ? "a recurrent key of over 256 dimensions" : nullptr;
  }
  const char* operator()(const op::Embed&) const { return nullptr; }
  const char* operator()(const op::Linear&) const { return nullptr; }
  const char* operator()(const op::Activate&) const { return nullptr; }
  const char* operator()(const op::Scale&) const { return nullptr; }
  const char* operator()(const op::ScaleByPosition&) const { return nullptr; }
  const char* operator()(const op::RopeTable&) const { return nullptr; }
};

size_t tapped_floats(const Segment& segment, int width) {
  return segment.taps.size() * (segment.length - segment.start) * width;
}

}  // namespace

std::optional<std::string> lacking_part(const Graph& graph) {
  check(graph);
  if (!graph.head_updates.empty()) return "adapters";
  for (const Operation& operation : graph.operations) {
    if (const char* part = std::visit(Lack{graph}, operation)) return part;
  }
  return {};
}

Network::Network(Graph graph, std::vector<SharedWeights> weights, std::vector<SharedWeights> tables,
                 Numerics numerics, std::shared_ptr<Device> device)
    : Executor(std::move(graph)),
      device_(std::move(device)),
      weights_(std::move(weights)),
      tables_(std::move(tables)),
      head_(std::make_shared<Head>(device_, this->weights(graph_.head), graph_.logit_cap)),
      products_(*device_, numerics.products),
      attention_(*device_, graph_.kv_layers, numerics.cache),
      buffer_rooms_(graph_.buffers.size(), Scratch(*device_)),
      buffers_(graph_.buffers.size()) {
  require(!lacking_part(graph_), "a GPU has no kernel for a part of this graph");
  for (const SharedWeights& each : weights_) {
    require(each->matrix().weights.layout.products == numerics.products,
            "a matrix has another dtype");
  }
  if (numerics.cache == Dtype::Int16) find_centres();
}

const SharedWeights& Network::weights(MatrixRef matrix, bool mapped) const {
  const SharedWeights& found = (mapped ? tables_ : weights_).at(matrix.index);
  require(found->outputs() == matrix.outputs && found->depth() == matrix.depth,
          "a matrix was packed in another shape than the graph's");
  return found;
}

const Matrix* Network::matrices_of(const std::vector<MatrixRef>& experts) {
  auto& [room, uploaded] =
      experts_.try_emplace(experts.data(), Scratch(*device_), nullptr).first->second;
  if (!uploaded) {
    std::vector<Matrix> matrices;
    for (MatrixRef expert : experts) matrices.push_back(weights(expert)->matrix());
    uploaded = room.upload(matrices);
  }
  return uploaded;
}

size_t Network::slot_bytes() const {
  return round_up(hidden_size(), 4) * sizeof(float) + attention_.slot_bytes() +
         recurrence_.slot_bytes();
}

void Network::resize(int slots, int states) {
  hidden_room_.release();
  hidden_ = hidden_room_.rows(slots, hidden_size());
  attention_.resize(slots);
  recurrence_.resize(slots, states);
}

Rows Network::at(View view) const {
  return {buffers_[view.buffer].data + view.offset, buffers_[view.buffer].stride};
}

void Network::upload_tokens() {
  std::vector<int32_t> columns(3 * tokens_.size());
  for (int row = 0; row < rows(); ++row) {
    const Token& token = tokens_[row];
    columns[row] = token.path[token.position];
    columns[rows() + row] = token.position, columns[2 * rows() + row] = token.slot;
  }
  ids_ = token_room_.upload(columns), positions_ = ids_ + rows(), slots_ = positions_ + rows();
}

void Network::step(const std::vector<Segment>& segments) {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    buffers_[i] = buffer_rooms_[i].rows(rows(), graph_.buffers[i]);
  }
  size_t taps = 0;
  for (const Segment& segment : segments) taps += tapped_floats(segment, stream_width());
  tapped_ = tap_room_.reserve<float>(taps);
  upload_tokens();
  attention_.plan(segments);
  recurrence_.plan(segments);

  walk([this](const auto& op) { run(op); }, [&](int layer) { begin_layer(layer, segments); });
  device_->launch_columns(rows(), hidden_size(),
                          CopyRows{at(graph_.hidden), hidden_, hidden_size(), nullptr, slots_});
  fetch_taps(segments);
}

void Network::begin_layer(int layer, const std::vector<Segment>& segments) {
  const int width = stream_width();
  const bool is_final = size_t(layer) + 1 == graph_.layer_starts.size();
  const Rows stream = at(graph_.stream);
  float* tapped = tapped_;
  int first = 0;
  for (const Segment& segment : segments) {
    const int count = segment.length - segment.start;
    const auto copy = [&](Rows from, Rows to) {
      device_->launch_columns(count, width, CopyRows{from, to, width, nullptr, nullptr});
    };
    const Rows own{stream[first], stream.stride};
    for (int tap : segment.taps) {
      if (tap == layer) copy(own, {tapped, size_t(width)});
      tapped += size_t(count) * width;
    }
    if (segment.lens == layer || (segment.lens >= 0 && is_final)) {
      const Rows all = lensed_.rows(rows(), width), kept{all[first], all.stride};
      is_final ? copy(kept, own) : copy(own, kept);
    }
    first += count;
  }
}

void Network::fetch_taps(const std::vector<Segment>& segments) const {
  const float* from = tapped_;
  for (const Segment& segment : segments) {
    const size_t count = tapped_floats(segment, stream_width());
    if (count) device_->download(segment.tapped, from, count), from += count;
  }
}

void Network::run(const op::Embed& op) {
  const Operand& table = weights(op.table, op.mapped)->matrix().weights;
  device_->launch_columns(rows(), divide_up(op.out.width, kIntegerBlock) * kWarp,
                          Embed{table, op.by_position ? positions_ : ids_, op.scale, at(op.out)});
}

void Network::run(const op::Normalise& op) {
  const int run = int(op.weight.size());
  const int runs = std::min(Normalise::kWidest / run, Normalise::kMostRuns);
  device_->launch({rows(), divide_up(op.in.width / run, runs)},
                  Normalise{at(op.in), at(op.out), op.in.width, run, runs, constants_(op.weight),
                            constants_(op.bias), op.epsilon, op.centred, op.accumulate});
}

void Network::run(const op::Linear& op) {
  products_.multiply(*weights(op.matrix), {at(op.in), rows(), op.in.width}, at(op.out),
                     op.accumulate);
}

void Network::run(const op::Activate& op) {
  const int width = op.out.width;
  device_->launch_columns(rows(), width,
                          Activate{at(op.in), at(op.times), at(op.out), width, width / op.in.width,
                                   op.activation, 0, 0});
}

void Network::run(const op::Scale& op) {
  device_->launch_columns(
      rows(), op.out.width,
      Scale{at(op.in), at(op.out), op.out.width, op.factor, op.accumulate, nullptr, 0});
}

void Network::run(const op::ScaleByPosition& op) {
  device_->launch_columns(
      rows(), op.x.width,
      Scale{at(op.x), at(op.x), op.x.width, op.strength, false, positions_, op.period});
}

void Network::run(const op::RopeTable& op) {
  const int pairs = int(op.frequencies.size());
  device_->launch_columns(rows(), pairs,
                          RopeTable{positions_, constants_(op.frequencies), pairs, op.lag,
                                    op.amplitude, at(op.out)});
}

void Network::run(const op::Attention& op) {
  attention_.attend(op, rows(),
                    {at(op.queries), at(op.keys), at(op.values), at(op.rope), at(op.out),
                     constants_(op.sinks), slots_});
}

void Network::run(const op::Experts& op) {
  const int experts = op.scores.width, count = rows() * op.per_token;
  const int width = op.in.width, inner_width = op.down[0].depth;
  Choice* choices = choices_.reserve<Choice>(count);
  device_->launch({rows()}, Route{at(op.scores), constants_(op.scales), experts, op.per_token,
                                  op.renormalise, choices});

  // The most tiles that any choices can make. Those that are left over have no rows.
  const int height = products_.tile_rows(divide_up(count, experts));
  const int most = std::min(count, count / height + experts);
  int32_t* sources = sources_.reserve<int32_t>(count);
  Tile* tiles = tiles_.reserve<Tile>(most);
  device_->launch(
      {1}, GroupChoices{choices, count, experts, op.per_token, sources, tiles, height, most});

  const int fused = op.gate_and_up[0].outputs;
  const Rows inner = inner_.rows(count, fused), outer = outer_.rows(count, width);
  products_.multiply({matrices_of(op.gate_and_up), tiles, most, height}, fused,
                     {at(op.in), count, width, sources}, inner);
  const Rows up{op.gated() ? inner.data + inner_width : nullptr, inner.stride};
  Activate activate{inner, up, inner, inner_width, 1, {}, 0, 0};
  if (const auto* clamped = std::get_if<ClampedSwiglu>(&op.activation)) {
    activate.slope = clamped->slope, activate.limit = clamped->limit;
  } else {
    activate.activation = std::get<Activation>(op.activation);
  }
  device_->launch_columns(count, inner_width, activate);
  products_.multiply({matrices_of(op.down), tiles, most, height}, width,
                     {inner, count, inner_width}, outer);
  device_->launch_columns(
      rows(), width, AddExperts{choices, op.per_token, width, outer, at(op.out), op.accumulate});
}

void Network::run(const op::Convolve& op) {
  recurrence_.convolve(op, rows(), slots_, at(op.in), at(op.out));
}

void Network::run(const op::LinearAttention& op) {
  recurrence_.attend(op, rows(), {at(op.queries), at(op.keys), at(op.values), at(op.steps),
                                  at(op.betas), at(op.out)});
}

}  // namespace logitd::cuda
