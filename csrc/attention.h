#pragma once

#include <memory>
#include <vector>

#include "kv_cache.h"
#include "segment.h"

namespace logitd {

// Attends over the KV cache of the layers that have one shape of heads. A subclass has the
// arithmetic of one dtype of cache.
//
// Rows whose paths share slots go over those together, so that the keys and values are read once.
// Each row's sums then go on over the rest of its own path, so sharing moves no bit.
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

  // Positions at which the paths of some rows have the same slots. Here and below, `first` counts
  // within `rows_`.
  struct Span {
    size_t offsets;
    int first, rows, begin, end;
  };
  // The rows that run as one task for each key-value head. A row's spans come by position.
  struct Bundle {
    int first, rows;
    size_t first_span, end_span;
  };

  // Spans begin at multiples of `span_step`. A key or a value takes `record_floats`.
  Attention(Pool& pool, Heads heads, int span_step, int record_floats)
      : pool_(pool),
        heads_(heads),
        cache_(heads.key_values, record_floats),
        span_step_(span_step) {}

  // Makes room for the tasks of a step.
  virtual void reserve(int most_rows, int longest) = 0;

  int task_count() const { return int(bundles_.size()) * heads_.key_values; }
  // Whether some threads would idle, unless tasks are cut up.
  bool is_uneven() const {
    return task_count() < 4 * pool_.threads() && task_count() % pool_.threads() != 0;
  }
  // The first position of a span that is in the window of any of its rows.
  int first_seen(const Span& span, int window) const;

  Pool& pool_;
  Heads heads_;
  KvCache cache_;
  std::vector<int64_t> offsets_;
  std::vector<int> rows_, lengths_;  // the step's rows in the order of their paths, and how long
  std::vector<Span> spans_;
  std::vector<Bundle> bundles_;

 private:
  // Some consecutive rows of one segment.
  struct Piece {
    size_t offsets;
    int first, rows;
    int shared;  // leading positions that it has in common with the piece before it
  };

  std::vector<Piece> cut(const std::vector<Segment>& segments, int most_rows);
  void add_spans(const Piece* first, const Piece* last, int begin);

  int span_step_;
};

}  // namespace logitd
