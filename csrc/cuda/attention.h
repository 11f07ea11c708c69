#pragma once

#include "../attention_plan.h"
#include "device.h"

namespace logitd::cuda {

// Attends over the KV cache, and owns it.
class Attention {
 public:
  struct Operands {
    Rows queries, keys, values, rope, out;  // null where the operation has none
    const float* sinks;
    const int32_t* slots;  // of each row, to store to
  };

  Attention(Device& device, const std::vector<Heads>& layers, Dtype cache);

  size_t slot_bytes() const;
  void resize(int slots);
  // Prepares for all the layers of one step.
  void plan(const std::vector<Segment>& segments);
  void attend(const op::Attention& op, int rows, const Operands& at);

  // As those of `Executor`.
  std::vector<float> cached_keys(int layer, int slot) const;
  void centre_keys(int layer, const std::vector<float>& centre);

 private:
  // Bundles whose work fits in memory together.
  struct Chunk {
    int first_bundle, bundles, first_row, rows, longest;
  };
  // A plan for one shape of heads, here and on the device.
  struct Shape {
    Heads heads;
    AttentionPlan plan;
    std::vector<Chunk> chunks;
    Attending job;
    Scratch slots, rows, lengths, spans, bundles;
  };
  struct Layer {
    size_t shape;
    Records keys, values;
    const float* centre;
    Scratch key_room, value_room, centre_room;
  };

  size_t record_bytes(int size) const;
  Records records(Scratch& room, size_t count, int size) const;
  size_t work_floats(const Heads& heads, int longest) const;
  void cut_into_chunks(Shape& shape) const;

  Device& device_;
  const bool integers_;
  std::vector<Shape> shapes_;
  std::vector<Layer> layers_;
  size_t capacity_ = 0;
  Scratch queries_{device_}, work_{device_};
};

}  // namespace logitd::cuda
