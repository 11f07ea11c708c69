#include "attention.h"

#include <algorithm>

#include "../require.h"

namespace logitd::cuda {
namespace {

constexpr size_t kMostWorkFloats = 64 << 20;

}  // namespace

Attention::Attention(Device& device, const std::vector<Heads>& layers, Dtype cache)
    : device_(device), integers_(cache == Dtype::Int16) {
  require(integers_ || cache == Dtype::Float32, "the KV cache holds float32 or int16");
  const Scratch room(device);
  for (const Heads& heads : layers) {
    size_t index = 0;
    while (index < shapes_.size() && !(shapes_[index].heads == heads)) ++index;
    if (index == shapes_.size()) {
      shapes_.push_back({heads, {}, {}, {}, room, room, room, room, room});
    }
    layers_.push_back({index, {}, {}, nullptr, room, room, room});
  }
}

size_t Attention::record_bytes(int size) const {
  return integers_ ? 2 * round_up(size, kCodeStep) + sizeof(float) : size * sizeof(float);
}

Records Attention::records(Scratch& room, size_t count, int size) const {
  std::byte* data = room.reserve<std::byte>(count * record_bytes(size));
  if (!integers_) return {data, nullptr, size};
  const int width = int(round_up(size, kCodeStep));
  return {data, reinterpret_cast<float*>(data + count * 2 * width), width};
}

size_t Attention::slot_bytes() const {
  size_t bytes = 0;
  for (const Layer& layer : layers_) {
    const Heads& heads = shapes_[layer.shape].heads;
    bytes += 2 * heads.key_values * record_bytes(heads.size);
  }
  return bytes;
}

void Attention::resize(int slots) {
  capacity_ = slots;
  for (Layer& layer : layers_) {
    const Heads& heads = shapes_[layer.shape].heads;
    layer.key_room.release(), layer.value_room.release();
    layer.keys = records(layer.key_room, capacity_ * heads.key_values, heads.size);
    layer.values = records(layer.value_room, capacity_ * heads.key_values, heads.size);
  }
}

std::vector<float> Attention::cached_keys(int layer, int slot) const {
  const Heads& heads = shapes_[layers_[layer].shape].heads;
  const Records& stored = layers_[layer].keys;
  std::vector<float> keys;
  std::vector<std::byte> codes(2 * stored.width);
  for (int head = 0; head < heads.key_values; ++head) {
    float scale;
    device_.download(codes.data(), stored.codes(head * capacity_ + slot), codes.size());
    device_.download(&scale, stored.scales + head * capacity_ + slot, 1);
    for (int d = 0; d < heads.size; ++d) {
      keys.push_back(float(int8_t(codes[d]) * 256 + uint8_t(codes[stored.width + d])) * scale);
    }
  }
  return keys;
}

void Attention::centre_keys(int layer, const std::vector<float>& centre) {
  layers_[layer].centre = layers_[layer].centre_room.upload(centre);
}

// Of one query.
size_t Attention::work_floats(const Heads& heads, int longest) const {
  return integers_ ? divide_up(longest, kStretch) * (2 + heads.size) : round_up(longest, kRun) + 4;
}

void Attention::cut_into_chunks(Shape& shape) const {
  shape.chunks.clear();
  for (int index = 0; index < int(shape.plan.bundles.size()); ++index) {
    const Bundle& bundle = shape.plan.bundles[index];
    const int* lengths = &shape.plan.lengths[bundle.first];
    const int longest = *std::max_element(lengths, lengths + bundle.rows);
    if (!shape.chunks.empty()) {
      Chunk grown = shape.chunks.back();
      ++grown.bundles, grown.rows += bundle.rows, grown.longest = std::max(grown.longest, longest);
      const size_t queries = size_t(grown.rows) * shape.heads.queries;
      if (queries * work_floats(shape.heads, grown.longest) <= kMostWorkFloats) {
        shape.chunks.back() = grown;
        continue;
      }
    }
    shape.chunks.push_back({index, 1, bundle.first, bundle.rows, longest});
  }
}

void Attention::plan(const std::vector<Segment>& segments) {
  for (Shape& shape : shapes_) {
    const AttentionPlan& plan = shape.plan;
    shape.plan.make(segments, shape.heads, {kTaskQueries, kRun, 0, device_.multiprocessors()});
    cut_into_chunks(shape);
    shape.job.slots = shape.slots.upload(plan.slots);
    shape.job.rows = shape.rows.upload(plan.rows);
    shape.job.lengths = shape.lengths.upload(plan.lengths);
    shape.job.spans = shape.spans.upload(plan.spans);
    shape.job.bundles = shape.bundles.upload(plan.bundles);
  }
}

void Attention::attend(const op::Attention& op, int rows, const Operands& at) {
  const Layer& layer = layers_[op.kv_layer];
  const Shape& shape = shapes_[layer.shape];
  const auto [heads, key_heads, size] = shape.heads;
  const HeadRecords stored{heads, key_heads, size, capacity_, layer.keys, layer.values,
                           records(queries_, size_t(rows) * heads, size), op.scale, op.soft_cap};
  device_.launch_columns(rows, (heads + key_heads) * kWarp,
                         StoreHeads{stored, at.queries, at.keys, at.values, at.rope,
                                    op.rope ? op.rope->width / 2 : 0, at.slots, layer.centre});
  for (const Chunk& chunk : shape.chunks) {
    Attending job = shape.job;
    static_cast<HeadRecords&>(job) = stored;
    job.bundles += chunk.first_bundle, job.first_row = chunk.first_row;
    job.window = op.window, job.sinks = at.sinks, job.out = at.out;
    const int queries = chunk.rows * heads;
    job.work = work_.rows(queries, work_floats(shape.heads, chunk.longest));
    if (integers_) {
      const int runs = divide_up(size, AttendIntegers::kDimensions);
      device_.launch({chunk.bundles, key_heads * runs, divide_up(chunk.longest, kStretch)},
                     AttendIntegers{job});
      device_.launch({queries}, MergeStretches{job});
    } else {
      device_.launch({chunk.bundles, key_heads, divide_up(chunk.longest, kRun)}, ScoreKeys{job});
      device_.launch({queries}, WeighScores{job});
      device_.launch({chunk.bundles, key_heads, divide_up(size, MixValues::kDimensions)},
                     MixValues{job});
    }
  }
}

}  // namespace logitd::cuda
