#pragma once

#include <vector>

#include "matrix.h"

namespace logitd {

// A path through the cache, of which the positions from `start` on are computed in this step.
struct Segment {
  const int32_t* tokens;
  const int32_t* slots;
  int length;
  int start;
};

struct Heads {
  int queries, key_values, size;

  int group() const { return queries / key_values; }
  int padded_size() const { return int(round_up(size, kPanel)); }
};

struct AttentionLayer {
  int index;
  float scale;
  int window;      // 0 for none
  float soft_cap;  // 0 for none
};

// Owns the cached keys and values of all layers, and attends over them.
//
// Slots are stored in blocks of [layer][head][keys, values][slot][dimension]. Consecutive slots of
// one head are then contiguous, and the memory in use grows from one end.
class Attention {
 public:
  static constexpr int kBlockSlots = 64;

  Attention(Pool& pool, Heads heads, int layers);

  const Heads& heads() const { return heads_; }
  int layers() const { return layers_; }
  size_t slot_bytes() const { return block_floats() * sizeof(float) / kBlockSlots; }
  void allocate(int slots);

  // Prepares for all the layers of one step.
  void plan(const std::vector<Segment>& segments);
  // Stores the keys and values of a row of [queries, keys, values].
  void store(int layer, int slot, const float* row);
  void attend(const AttentionLayer& layer, Rows in, Rows out);

 private:
  // Some consecutive rows of one segment, for one key-value head.
  struct Task {
    size_t offsets;
    int row, position, positions, head;
  };

  size_t plane_floats() const { return size_t(kBlockSlots) * heads_.padded_size(); }
  size_t block_floats() const;
  int64_t offset(int slot) const;
  float* keys(int layer, int head) const;
  Attend prepare(const AttentionLayer& layer, const Task& task, Rows in, float* scratch) const;
  void finish(const Attend& job, const Task& task, int begin, int end, Rows out) const;
  void attend_in_parts(const AttentionLayer& layer, Rows in, Rows out);
  float* scratch(int index) const { return scratch_.floats() + index * scratch_floats_; }

  Pool& pool_;
  Heads heads_;
  int layers_;
  Pages cache_, scratch_;
  std::vector<int64_t> offsets_;
  std::vector<Task> tasks_;
  size_t scores_stride_ = 0, scratch_floats_ = 0;
  bool in_parts_ = false;
};

}  // namespace logitd
