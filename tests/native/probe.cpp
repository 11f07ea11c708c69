// Runs every kernel on a made-up network, and prints the instruction set and a hash of the results.
#include <cstdio>
#include <numeric>

#include "distribution.h"
#include "network.h"

using namespace logitd;

constexpr int kVocabulary = 203, kWidth = 45, kInner = 777, kLength = 300, kTop = 7;
constexpr Heads kHeads{3, 1, 40};

static uint64_t counter = 0, hash = 14695981039346656037u;

static float noise() { return float(2 * uniform(1, counter++, 0) - 1); }

static std::vector<float> noises(int n) {
  std::vector<float> values(n);
  for (float& value : values) value = noise();
  return values;
}

template <class T>
static void absorb(const std::vector<T>& values) {
  const auto* bytes = reinterpret_cast<const unsigned char*>(values.data());
  for (size_t i = 0; i < values.size() * sizeof(T); ++i) hash = (hash ^ bytes[i]) * 1099511628211u;
}

static Network::Weights matrix(int outputs, int depth, WeightType type) {
  auto weights = std::make_shared<Matrix>(outputs, depth, type);
  std::vector<float> full = noises(outputs * depth);
  std::vector<uint16_t> halves;
  for (float value : full) {
    // Every float16 below a half, subnormal ones too; or bfloat16 from 1/128 to a half.
    const int size = type == WeightType::Float16 ? int(value * value * 0x3800)
                                                 : 0x3c00 + int(value * value * 0x300);
    halves.push_back(uint16_t(size | (value < 0) << 15));
  }
  const void* source = type == WeightType::Float32 ? (void*)full.data() : (void*)halves.data();
  weights->fill(0, outputs, source, depth, 1);
  weights->set_bias(noises(outputs));
  return weights;
}

int main() {
  const Activation activations[] = {Activation::Silu, Activation::Gelu, Activation::GeluTanh,
                                    Activation::Relu};
  const int query_width = kHeads.queries * kHeads.size, qkv_width = query_width + 2 * kHeads.size;
  Network net(2, kHeads, 4);
  const int x = net.add_buffer(kWidth), normed = net.add_buffer(kWidth);
  const int qkv = net.add_buffer(qkv_width), attended = net.add_buffer(query_width);
  const int gated = net.add_buffer(2 * kInner), inner = net.add_buffer(kInner);
  const int rotation = net.add_rotation({1, 0.3f, 0.01f}, 1.1f);
  net.add_embedding(matrix(kVocabulary, kWidth, WeightType::BFloat16), x, 2);
  net.add_positions(matrix(kLength, kWidth, WeightType::Float16), x);
  for (int layer = 0; layer < 4; ++layer) {
    const auto type = WeightType(layer % 3);
    const bool odd = layer % 2;
    net.add_norm({noises(kWidth), noises(odd * kWidth), 1e-5f, odd}, x, normed, false, 0, 1);
    net.add_linear(matrix(qkv_width, kWidth, type), normed, qkv, false);
    net.add_attention({layer, 0.2f, odd * 21, layer / 2 * 4.f}, rotation, qkv, attended);
    net.add_linear(matrix(kWidth, query_width, type), attended, x, true);
    net.add_linear(matrix(2 * kInner, kWidth, type), normed, gated, false);
    net.add_activation(activations[layer], gated, inner);
    net.add_linear(matrix(kWidth, kInner, type), inner, x, true);
  }
  net.add_norm({noises(kWidth), {}, 1e-5f, false}, x, normed, false, 0, 1);
  net.set_head(matrix(kVocabulary, kWidth, WeightType::BFloat16), normed, 9);
  net.allocate(kLength);

  std::vector<int32_t> tokens(kLength), slots(kLength), top_ids(kLength * kTop);
  for (int32_t& token : tokens) token = int(uniform(2, counter++, 0) * kVocabulary);
  std::iota(slots.rbegin(), slots.rend(), 0);
  int start = 0;
  for (int end : {279, 280, 282, 285, 289, 294, kLength}) {
    net.forward({{tokens.data(), slots.data(), end, start}});
    start = end;
  }
  std::vector<double> totals(kLength);
  std::vector<float> top(kLength * kTop), rows(kLength * kVocabulary), shaped(kVocabulary);
  net.summarise(slots.data(), kLength, kTop, {totals.data(), top_ids.data(), top.data(), rows.data()});
  const Distribution distribution(rows.data(), kVocabulary, {0.8, 0, 0.9, 0.01, true});
  distribution.write_logprobs(shaped.data());
  absorb(totals), absorb(top_ids), absorb(top), absorb(rows), absorb(shaped);
  absorb(distribution.split(3, slots.data(), kLength, 4, tokens.data()).ends), absorb(tokens);
  std::printf("%s %016llx %.6f\n", kernels().name, (unsigned long long)hash, totals.back());
}
