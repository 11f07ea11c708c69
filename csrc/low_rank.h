#pragma once

#include <vector>

#include "matrix.h"
#include "segment.h"

namespace logitd {

// Runs op::LowRank. An adapter's products take only its own rows, so the base's cost nothing.
class LowRank {
 public:
  LowRank(Pool& pool, const PackedWeights& weights) : pool_(pool), weights_(weights) {}

  void plan(const std::vector<Segment>& segments);
  void run(const op::LowRank& op, Rows in, Rows out);

 private:
  // Neighbouring rows of a step that have one adapter.
  struct Run {
    int adapter, first, rows;
  };
  // An update on a run, and its first columns in `narrow_` and `wide_`.
  struct Term {
    const op::LowRank::Update* update;
    Run run;
    int narrow, wide;
  };

  Pool& pool_;
  const PackedWeights& weights_;
  std::vector<Run> runs_;
  int rows_ = 0;
  std::vector<Term> terms_;
  Pages narrow_, wide_;
  Products products_;
};

}  // namespace logitd
