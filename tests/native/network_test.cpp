// Runs every operation in a made-up network, and prints the instruction set and a hash of the
// results, which must be the same for every build.
#include "network.h"

#include <unistd.h>

#include <cmath>
#include <numeric>

#include "check.h"
#include "noise.h"

namespace {

using namespace logitd;

constexpr int kVocabulary = 203, kWidth = 45, kLength = 280, kTop = 7;

class MadeUp {
 public:
  explicit MadeUp(Numerics numerics) : numerics(numerics) {
    graph.head = matrix(kVocabulary, kWidth, WeightFormat::BFloat16);
    graph.logit_cap = 9;
    graph.head_updates = {{{matrix(3, kWidth, WeightFormat::Float32),
                            matrix(kVocabulary, 3, WeightFormat::Float32), 0.1f, 0}}};
    const View x = graph.hidden = buffer(kWidth), positions = buffer(kWidth), rope = buffer(6);
    add(op::Embed{graph.head, false, 2, x});
    add(op::Embed{matrix(kLength, kWidth, WeightFormat::Float16), true, 1, positions});
    add(op::Scale{0.5f, positions, x, true});
    add(op::RopeTable{{1, 0.3f, 0.01f}, 1.1f, 0, rope});
    ngrams();
    indexed_attention(rope);
    attention({3, 1, 40}, rope, 0, 0);
    attention({2, 2, 7}, std::nullopt, 21, 4);
    experts(Activation::Silu, false);
    experts(ClampedSwiglu{1.7f, 2}, true);
    experts(Activation::ReluSquared, true, SigmoidRouting{noise_.numbers(6), 3, 2, 1e-6f});
    add_to_hidden(convolve(19, true));
    linear_attention(true), linear_attention(false);
    for (Activation activation : {Activation::Silu, Activation::Gelu, Activation::GeluTanh,
                                  Activation::Relu, Activation::Identity}) {
      const int inner = activation == Activation::Silu ? 777 : 21;
      const View both = linear(normed(), 2 * inner), gate = part(both, 0, inner);
      add(op::Activate{activation, gate, part(both, inner, inner), gate});
      add_to_hidden(gate);
    }
    add(op::Normalise{noise_.numbers(kWidth), noise_.numbers(kWidth), 1e-5f, true, x, x, false});
  }

  const Numerics numerics;
  Graph graph{};
  std::vector<Projection> weights;
  std::vector<MappedTable> tables;

 private:
  static View part(View view, int offset, int width) { return {view.buffer, offset, width}; }
  void add(Operation operation) { graph.operations.push_back(std::move(operation)); }

  View buffer(int width) {
    graph.buffers.push_back(width);
    return {int(graph.buffers.size()) - 1, 0, width};
  }

  MatrixRef matrix(int outputs, int depth, WeightFormat format) {
    weights.push_back(Projection({noise_.matrix(outputs, depth, format, numerics)}));
    return {int(weights.size()) - 1, outputs, depth};
  }

  MatrixRef projection(int outputs, int depth) {
    const MatrixRef made = matrix(outputs, depth, WeightFormat(matrices_++ % 3));
    if (matrices_ % 2) weights.back().matrices()[0]->set_bias(noise_.numbers(outputs));
    return made;
  }

  View normed() {
    const View out = buffer(kWidth);
    add(op::Normalise{noise_.numbers(kWidth / 3), {}, 1e-5f, false, graph.hidden, out, false});
    return out;
  }

  View linear(View in, int outputs) {
    const View out = buffer(outputs);
    add(op::Linear{projection(outputs, in.width), in, out, false});
    op::LowRank adapter{{}, in, out};
    adapter.updates.resize(1);
    for (int column : {0, outputs / 2}) {
      const int rank = 1 + column % 19;
      adapter.updates[0].push_back({matrix(rank, in.width, WeightFormat::Float32),
                                    matrix(outputs / 2, rank, WeightFormat::Float32), 0.01f,
                                    column});
    }
    add(adapter);
    return out;
  }

  void add_to_hidden(View in) {
    add(op::Linear{projection(kWidth, in.width), in, graph.hidden, true});
  }

  // A second layer attends to the same keys and values, and has sinks.
  void attention(Heads heads, std::optional<View> rope, int window, float cap) {
    const int width = heads.queries * heads.size, keys = heads.key_values * heads.size;
    const View qkv = linear(normed(), width + 2 * keys), queries = part(qkv, 0, width);
    const View out = buffer(width);
    const int layer = int(graph.kv_layers.size());
    graph.kv_layers.push_back(heads);
    add(op::ScaleByPosition{0.1f, 50, queries});
    add(op::Attention{layer, queries, part(qkv, width, keys), part(qkv, width + keys, keys), rope,
                      0.2f, window, cap, {}, out});
    add_to_hidden(out);
    add(op::Attention{layer, queries, {}, {}, {}, 0.1f, 5, 0, noise_.numbers(heads.queries), out});
    add_to_hidden(out);
  }

  // Its queries come from a product for each head.
  void indexed_attention(View rope) {
    constexpr int kSize = 19, kIndexSize = 7;
    const View in = linear(normed(), 2 * 12), queries = buffer(2 * kSize), out = buffer(2 * kSize);
    add(op::LinearByHead{{projection(kPanel, 9), projection(kPanel, 9)}, in, queries});
    const View both = linear(normed(), 2 * kSize), own = linear(normed(), 6 * kIndexSize);
    const op::Index index{3, 4, part(own, kIndexSize, 5 * kIndexSize), part(own, 0, kIndexSize),
                          noise_.numbers(kIndexSize), 1e-6f, buffer(rope.width)};
    add(op::RopeTable{{1, 0.3f, 0.01f}, 1.1f, 2, index.block_rope});
    graph.kv_layers.push_back({2, 1, kSize});
    add(op::Attention{int(graph.kv_layers.size()) - 1, queries, part(both, 0, kSize),
                      part(both, kSize, kSize), rope, 0.2f, 0, 0, {}, out, index});
    add_to_hidden(out);
  }

  void ngrams() {
    constexpr int kRows = 30, kDepth = 5;
    char path[] = "/tmp/logitd-table-XXXXXX";
    const int file = mkstemp(path);
    const std::vector<float> rows = noise_.numbers(kRows * kDepth);
    CHECK(write(file, rows.data(), rows.size() * sizeof(float)) > 0);
    MappedTable& table = tables.emplace_back(kDepth, WeightFormat::Float32);
    table.add(path, 20 * kDepth * sizeof(float), 10), table.add(path, 0, 20);
    close(file), unlink(path);
    const View out = buffer(2 * kDepth), scores = buffer(2);
    add(op::EmbedNgrams{{0, kRows, kDepth}, {INT64_MAX / 3, -77, 5}, {{2, 13, 0}, {3, 17, 13}}, 7,
                        out});
    add(op::Similarity{1e-6f, out, linear(normed(), out.width), scores});
    add(op::Activate{Activation::Sigmoid, scores, out, out});
    add_to_hidden(out);
  }

  // With sigmoids they have no gates.
  void experts(std::variant<Activation, ClampedSwiglu> activation, bool renormalise,
               std::optional<SigmoidRouting> sigmoid = {}) {
    const View in = normed();
    op::Experts op{{}, {}, noise_.numbers(6), activation, 2, renormalise, linear(in, 6), in,
                   graph.hidden, true, sigmoid};
    for (int expert = 0; expert < 6; ++expert) {
      op.gate_and_up.push_back(projection(sigmoid ? 11 : 2 * 11, kWidth));
      op.down.push_back(projection(kWidth, 11));
    }
    add(op);
  }

  View convolve(int width, bool by_token) {
    const op::Convolve op{noise_.numbers(3 * width), noise_.numbers(by_token * width), by_token,
                          linear(normed(), width), buffer(width)};
    add(op);
    return op.out;
  }

  void linear_attention(bool delta_rule) {
    constexpr int kKey = 9, kValues = 2 * 125;
    const View qkv = convolve(2 * kKey + kValues, false), gates = linear(normed(), 5);
    const View both = part(qkv, 0, 2 * kKey), out = buffer(kValues);
    add(op::Normalise{std::vector<float>(kKey, 1.f / 3), {}, 1e-6f, false, both, both, false});
    op::LinearAttention op{kKey, noise_.numbers(2), noise_.numbers(2), part(qkv, 0, kKey),
                           part(qkv, kKey, kKey), part(qkv, 2 * kKey, kValues), part(gates, 0, 2),
                           {}, 1.5f, {}, out};
    if (delta_rule) op.betas = part(gates, 2, 2);
    else op.skips = noise_.numbers(2);
    add(op);
    add(op::Activate{Activation::Sigmoid, part(gates, 4, 1), out, out});
    add_to_hidden(out);
  }

  Noise noise_;
  int matrices_ = 0;
};

template <class T>
void absorb(uint64_t& hash, const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(T); ++i) hash = (hash ^ bytes[i]) * 1099511628211u;
}

// Of all rows but the first and last three, against sums in double over the whole rows.
std::vector<float> checked_measures(Head& head, const std::vector<int32_t>& slots,
                                    const std::vector<int32_t>& tokens,
                                    const std::vector<float>& rows) {
  constexpr size_t kFirst = 3, kCount = kLength - 2 * kFirst;
  std::vector<int32_t> odd, ranks(kCount);
  for (int id = 1; id < kVocabulary; id += 2) odd.push_back(id);
  std::vector<float> out(5 * kCount);
  float *own = out.data(), *entropy = own + kCount, *variance = entropy + kCount;
  float *last_id = variance + kCount, *log_mass = last_id + kCount;
  const readout::Measurements measurements{{&tokens[0], &tokens[kCount]}, {kVocabulary - 1}, {odd},
                                           own, entropy, variance, ranks.data(), last_id, log_mass};
  head.read(slots.data(), kLength, {{kFirst, kCount, measurements}});
  for (size_t i = 0; i < kCount; ++i) {
    const float* row = &rows[(kFirst + i) * kVocabulary];
    double mean = 0, square = 0, mass = 0;
    int ahead = 0;
    for (int id = 0; id < kVocabulary; ++id) {
      const double p = std::exp(double(row[id]));
      mean += p * row[id], square += p * row[id] * row[id], mass += id % 2 * p;
      ahead += Ranked{row[id], id} < Ranked{own[i], tokens[i]};
    }
    CHECK(own[i] == row[tokens[i]] && last_id[i] == row[kVocabulary - 1] && ranks[i] == ahead + 1);
    CHECK(std::fabs(entropy[i] + mean) < 1e-5);
    CHECK(std::fabs(variance[i] - (square - mean * mean)) < 1e-4);
    CHECK(std::fabs(log_mass[i] - std::log(mass)) < 1e-5);
  }
  return out;
}

// Each inner list is a step, and gives the ends of its segments.
uint64_t hash_of(const MadeUp& model, int threads, const std::vector<std::vector<int>>& steps) {
  Network network(model.graph, model.weights, model.tables, model.numerics,
                  std::make_shared<Pool>(threads));
  if (!network.hidden_centre().empty()) {
    network.head().set_centre(network.hidden_centre(), Noise().numbers(kVocabulary));
  }
  network.allocate(kLength, 1);
  std::vector<int32_t> tokens(kLength), slots(kLength), top_ids(kLength * kTop);
  for (int i = 0; i < kLength; ++i) tokens[i] = int(uniform(2, i, 0) * kVocabulary);
  std::iota(slots.rbegin(), slots.rend(), 0);
  int cached = 0, saved = 0;
  for (const std::vector<int>& ends : steps) {
    std::vector<Segment> segments;
    for (int end : ends) {
      segments.push_back({tokens.data(), slots.data(), end, saved, cached - saved, 0, {}, 1});
      // After an odd number of tokens no state is kept, so the next segment repeats some.
      if (end % 2 == 0) segments.back().saves = {{saved = end, 0}};
      cached = end;
    }
    network.forward(segments);
  }

  std::vector<double> totals(kLength);
  std::vector<float> top(kLength * kTop), rows(kLength * kVocabulary), logits(kLength);
  std::vector<float> states(kLength * network.head().width());
  network.head().read(
      slots.data(), kLength,
      {{0, kLength, readout::Summary{kTop, totals.data(), top_ids.data(), top.data()}},
       {0, kLength, readout::WholeRows{rows.data()}},
       {0, kLength, readout::TokenLogits{tokens, logits.data()}},
       {1, kLength - 1, readout::HiddenStates{states.data()}}});
  CHECK(std::equal(&states[0], &states[kWidth], network.head().hidden_state(slots[1])));
  for (int i = 0; i < kLength; ++i) {
    CHECK(std::isfinite(totals[i]));
    CHECK(float(logits[i] - totals[i]) == rows[i * kVocabulary + tokens[i]]);
  }
  // The slots run backwards, so each position is held against its mirror image.
  std::vector<float> own(kLength * kVocabulary), nats(kLength);
  network.head().logits(network.head().hidden_state(0), kLength, own.data());
  network.head().read(slots.data(), kLength,
                      {{0, kLength, readout::Divergences{own.data(), nats.data()}}});
  for (int i = 0; i < kLength; ++i) CHECK(slots[i] == i ? nats[i] == 0 : nats[i] > 0);
  std::vector<float> shaped(kVocabulary);
  const Distribution distribution(rows.data(), kVocabulary, {0.8, 0, 0.9, 0.01, true});
  distribution.write_logprobs(shaped.data());

  uint64_t hash = 14695981039346656037u;
  absorb(hash, totals), absorb(hash, top_ids), absorb(hash, top), absorb(hash, rows);
  absorb(hash, checked_measures(network.head(), slots, tokens, rows));
  absorb(hash, distribution.split(3, slots.data(), kLength, 4, tokens.data()).ends);
  absorb(hash, shaped), absorb(hash, tokens), absorb(hash, nats);
  return hash;
}

TEST(a_network_gives_the_same_bits_however_it_is_run) {
  const std::vector<std::vector<int>> steps{{1, 100, 260}, {261}, {262},    {265},
                                            {266},         {271}, {kLength}};
  uint64_t hashes = 0;
  for (Dtype products : {Dtype::Float32, Dtype::Int8, Dtype::Int16}) {
    const MadeUp model({products, is_integer(products) ? Dtype::Int16 : Dtype::Float32});
    const uint64_t hash = hash_of(model, 1, {{kLength}});
    for (int threads = 3; threads < 3 + effort; ++threads) {
      CHECK(hash == hash_of(model, threads, steps));
    }
    hashes = hashes * 31 + hash;
  }
  std::printf("%s %016llx\n", kernels().name, (unsigned long long)hashes);
}

}  // namespace
