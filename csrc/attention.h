#pragma once

#include <vector>

#include "kv_cache.h"
#include "segment.h"

namespace logitd {

// Attends over the KV cache of the layers that have one shape of heads.
//
// Rows whose paths share slots go over those together, so that the keys and values are read once.
// Each row's chains then go on over the rest of its own path, so sharing moves no bit.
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
  // Some consecutive rows of one segment. Here and below, `first` counts within `rows_`.
  struct Piece {
    size_t offsets;
    int first, rows;
    int shared;  // leading positions that it has in common with the piece before it
  };
  // Positions at which the paths of some rows have the same slots. It begins at a whole panel.
  struct Span {
    size_t offsets;
    int first, rows, begin, end;
  };
  // The rows that run as one task for each key-value head. A row's spans come by position.
  struct Bundle {
    int first, rows;
    size_t first_span, end_span;
  };
  struct Task {
    const Bundle& bundle;
    int head;
    Attend job;
  };

  std::vector<Piece> cut(const std::vector<Segment>& segments, int most_rows);
  void add_spans(const Piece* first, const Piece* last, int begin);

  int task_count() const { return int(bundles_.size()) * heads_.key_values; }
  Task prepare(const op::Attention& op, int layer, int index, Rows in, float* scratch) const;
  template <class Body>
  void each_span(const Task& task, const Body& body) const;
  void score(const Task& task, int part, int parts, float* panels) const;
  void finish(const Task& task, int begin_dimension, int end_dimension, Rows out) const;
  void attend_in_parts(const op::Attention& op, int layer, Rows in, Rows out);
  size_t key_floats() const { return kernels().tile_panels * kPanel * cache_.padded_size(); }
  float* scratch(int index) const { return scratch_.floats() + index * scratch_floats_; }

  Pool& pool_;
  Heads heads_;
  KvCache cache_;
  Pages scratch_;
  std::vector<int64_t> offsets_;
  std::vector<int> rows_, lengths_;  // the step's rows in the order of their paths, and how long
  std::vector<Span> spans_;
  std::vector<Bundle> bundles_;
  size_t scores_stride_ = 0, scratch_floats_ = 0;
  bool in_parts_ = false;
};

}  // namespace logitd
