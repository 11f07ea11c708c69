#pragma once

#include <memory>
#include <vector>

#include "attention_plan.h"
#include "kv_cache.h"

namespace logitd {

// Attends over the KV cache of the layers that have one shape of heads. A subclass has the
// arithmetic of one dtype of cache.
class Attention {
 public:
  virtual ~Attention() = default;

  KvCache& cache() { return cache_; }
  const Heads& heads() const { return heads_; }

  // Prepares for all the layers of one step.
  void plan(const std::vector<Segment>& segments);
  // `layer` is a number that this cache gave out. `keys` may be overwritten.
  virtual void store(int layer, int slot, float* keys, const float* values) = 0;
  virtual void attend(const op::Attention& op, int layer, Rows queries, Rows out) = 0;

 protected:
  // Enough queries to pay for rearranging the keys or the values.
  static constexpr int kTaskQueries = 48;

  // Spans begin at multiples of `span_step`. A key or a value takes `record_floats`.
  Attention(Pool& pool, Heads heads, int span_step, int record_floats)
      : pool_(pool),
        heads_(heads),
        cache_(heads.key_values, record_floats),
        span_step_(span_step) {}

  // Makes room for the tasks of a step.
  virtual void reserve(int most_rows, int longest) = 0;

  int task_count() const { return int(plan_.bundles.size()) * heads_.key_values; }
  // Whether some threads would idle, unless tasks are cut up.
  bool is_uneven() const {
    return task_count() < 4 * pool_.threads() && task_count() % pool_.threads() != 0;
  }
  int first_seen(const Span& span, int window) const {
    return span.first_seen(plan_.lengths.data(), window);
  }

  Pool& pool_;
  Heads heads_;
  KvCache cache_;
  AttentionPlan plan_;
  std::vector<int64_t> offsets_;  // in the cache, of each of the plan's slots

 private:
  int span_step_;
};

}  // namespace logitd
