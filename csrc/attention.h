#pragma once

#include <vector>

#include "kv_cache.h"
#include "segment.h"

namespace logitd {

// Attends over the KV cache of the layers that have one shape of heads.
class Attention {
 public:
  Attention(Pool& pool, Heads heads) : pool_(pool), heads_(heads), cache_(heads) {}

  KvCache& cache() { return cache_; }
  const KvCache& cache() const { return cache_; }

  // Prepares for all the layers of one step.
  void plan(const std::vector<Segment>& segments);
  // `layer` is a number that this cache gave out.
  void attend(const op::Attention& op, int layer, Rows queries, Rows out);

 private:
  // Some consecutive rows of one segment, for one key-value head.
  struct Task {
    size_t offsets;
    int row, position, positions, head;
  };

  Attend prepare(const op::Attention& op, int layer, const Task& task, Rows in,
                 float* scratch) const;
  void finish(const Attend& job, const Task& task, int begin, int end, Rows out) const;
  void attend_in_parts(const op::Attention& op, int layer, Rows in, Rows out);
  float* scratch(int index) const { return scratch_.floats() + index * scratch_floats_; }

  Pool& pool_;
  Heads heads_;
  KvCache cache_;
  Pages scratch_;
  std::vector<int64_t> offsets_;
  std::vector<Task> tasks_;
  size_t scores_stride_ = 0, scratch_floats_ = 0;
  bool in_parts_ = false;
};

}  // namespace logitd
