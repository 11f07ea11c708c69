#include "executor.h"

#include <algorithm>

#include "require.h"
#include "scalar.h"

namespace logitd {
namespace {

// The length of the made-up path from which centres are found. Changing it changes the numerics.
constexpr int kProbeTokens = 16;

// The mean over the probe's slots. The first is left out, as many models treat it as no other.
template <class Vector>
std::vector<float> centre_of(int slots, const Vector& vector_at) {
  std::vector<float> sums(vector_at(0).size());
  for (int slot = 1; slot < slots; ++slot) {
    const std::vector<float> own = vector_at(slot);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += own[i];
  }
  for (float& sum : sums) sum = slots > 1 && std::isfinite(sum) ? sum / float(slots - 1) : 0;
  return sums;
}

void check_tokens(const std::vector<int32_t>& tokens, int vocabulary) {
  bool outside = false;
  for (int32_t id : tokens) outside |= uint32_t(id) >= uint32_t(vocabulary);
  require(!outside, "no such token");
}

}  // namespace

Executor::Executor(Graph graph)
    : graph_(std::move(graph)), adapters_(int(graph_.head_updates.size())) {
  check(graph_);
  for (const Operation& operation : graph_.operations) {
    if (const auto* embed = std::get_if<op::Embed>(&operation)) {
      int& limit = embed->by_position ? position_limit_ : token_limit_;
      limit = std::min(limit, embed->table.outputs);
    } else if (const auto* low_rank = std::get_if<op::LowRank>(&operation)) {
      const int adapters = int(low_rank->updates.size());
      require(adapters_ == 0 || adapters_ == adapters, "the layers differ in their adapters");
      adapters_ = adapters;
    }
  }
}

void Executor::allocate(int slots, int states) {
  slots_ = states_ = 0;
  resize(slots, states);
  slots_ = slots, states_ = states;
}

// From ids spread evenly over the vocabulary.
void Executor::find_centres() {
  const int count = std::min(kProbeTokens, position_limit_);
  std::vector<int32_t> tokens, slots;
  for (int i = 0; i < count; ++i) {
    tokens.push_back(int(int64_t(token_limit_) * (2 * i + 1) / (2 * count))), slots.push_back(i);
  }
  allocate(count, 0);
  forward({{tokens.data(), slots.data(), count, 0, 0, -1, {}, 0}});
  // A cap or a sink makes a softmax depend on the scores' origin.
  std::vector<bool> is_free(graph_.kv_layers.size(), true);
  for (const Operation& operation : graph_.operations) {
    const auto* op = std::get_if<op::Attention>(&operation);
    if (op && (op->soft_cap != 0 || !op->sinks.empty())) is_free[op->kv_layer] = false;
  }
  StandardArithmetic arithmetic;
  for (int layer = 0; layer < int(is_free.size()); ++layer) {
    if (!is_free[layer]) continue;
    centre_keys(layer, centre_of(count, [&](int slot) { return cached_keys(layer, slot); }));
  }
  hidden_centre_ = centre_of(count, [&](int32_t slot) {
    std::vector<float> state(hidden_size());
    read(&slot, 1, {{0, 1, readout::HiddenStates{state.data()}}});
    state.resize(graph_.head.depth);
    return state;
  });
  allocate(0, 0);
}

void Executor::check_slots(const int32_t* slots, int count) const {
  require(std::all_of(slots, slots + count, [&](int slot) { return 0 <= slot && slot < slots_; }),
          "a slot is outside the cache");
}

void Executor::check_segment(const Segment& segment) const {
  require(0 <= segment.start && segment.start < segment.length, "a segment is empty");
  require(segment.length <= position_limit_, "a path is longer than the context");
  require(0 <= segment.adapter && segment.adapter <= adapters_, "no such adapter");
  check_slots(segment.slots, segment.length);

  const auto is_layer = [&](int layer) {
    return 0 <= layer && size_t(layer) + 1 < graph_.layer_starts.size();
  };
  require((segment.lens < 0 || is_layer(segment.lens)) &&
              std::all_of(segment.taps.begin(), segment.taps.end(), is_layer),
          "no such layer");

  const auto exists = [&](int state) { return 0 <= state && state < states_; };
  require(!state_bytes() || segment.start == 0 || exists(segment.state), "no state to resume from");
  int previous = segment.start;
  for (const auto& [length, state] : segment.saves) {
    require(previous < length && length <= segment.length && exists(state), "no such save");
    previous = length;
  }
}

void Executor::forward(const std::vector<Segment>& segments) {
  tokens_.clear();
  for (const Segment& segment : segments) {
    check_segment(segment);
    for (int i = segment.start; i < segment.length; ++i) {
      require(0 <= segment.tokens[i] && segment.tokens[i] < token_limit_, "no such token");
      const bool cached = i - segment.start < segment.repeated;
      tokens_.push_back({segment.tokens, i, cached ? -1 : segment.slots[i], segment.adapter});
    }
  }
  if (!tokens_.empty()) step(segments);
}

void Executor::check_readout(const Readout& readout, int slots) const {
  const int size = vocabulary();
  require(readout.first <= size_t(slots) && readout.count <= slots - readout.first,
          "a readout has more rows than there are slots");
  if (const auto* summary = std::get_if<readout::Summary>(&readout.kind)) {
    require(0 <= summary->k && summary->k <= size, "k is outside the vocabulary");
  } else if (const auto* logits = std::get_if<readout::TokenLogits>(&readout.kind)) {
    require(logits->tokens.size() == readout.count, "each slot needs a token");
    check_tokens(logits->tokens, size);
  } else if (const auto* measured = std::get_if<readout::Measurements>(&readout.kind)) {
    require(measured->tokens.size() == readout.count, "each slot needs a token");
    check_tokens(measured->tokens, size), check_tokens(measured->ids, size);
    for (const auto& set : measured->sets) {
      require(set.size() <= size_t(size), "a set is larger than the vocabulary");
      check_tokens(set, size);
    }
  }
}

void Executor::read(const int32_t* slots, int count, const std::vector<Readout>& readouts) {
  check_slots(slots, count);
  for (const Readout& each : readouts) check_readout(each, count);
  fill(slots, count, readouts);
}

}  // namespace logitd
