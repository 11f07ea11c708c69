#pragma once

#include <vector>

#include "graph.h"
#include "segment.h"
#include "spans.h"

namespace logitd {

// How the rows of a step attend together, on any executor.
//
// Rows whose paths share slots go over those together, so that the keys and values are read once.
// Each row's sums then go on over the rest of its own path, so sharing moves no bit.
class AttentionPlan {
 public:
  struct Sizes {
    int task_queries;  // the most in a task, unless one row has more
    int span_step;     // spans begin at multiples of it
    int padding;       // repeats of its last slot that follow each path
    int workers;       // that the tasks are shared among
  };

  void make(const std::vector<Segment>& segments, const Heads& heads, Sizes sizes);

  std::vector<int32_t> slots;      // of each segment's path in turn
  std::vector<int> rows, lengths;  // the step's rows in the order of their paths, and how long
  std::vector<Span> spans;
  std::vector<Bundle> bundles;

 private:
  // Some consecutive rows of one segment.
  struct Piece {
    size_t path;
    int first, rows;
    int shared;  // leading positions that it has in common with the piece before it
  };

  std::vector<Piece> cut(const std::vector<Segment>& segments, int most_rows, Sizes sizes);
  void add_spans(const Piece* first, const Piece* last, int begin);
};

}  // namespace logitd
