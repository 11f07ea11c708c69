#pragma once

#include <vector>

#include "distribution.h"
#include "matrix.h"

namespace logitd {

// Runs mixtures of experts. Rows are grouped by expert, so that each expert's weights are read once
// in a step, and only if a row chose it.
class Experts {
 public:
  Experts(Pool& pool, const PackedWeights& weights) : pool_(pool), weights_(weights) {}

  void run(const op::Experts& op, int rows, Rows scores, Rows in, Rows out);

 private:
  struct Choice {
    int expert;
    float weight;
    int place;  // its row among the grouped ones
  };

  // Each writes a row's choices. Ties go to the lower index.
  static void route_by_softmax(const op::Experts& op, float* scores, std::vector<Ranked>& top,
                               Choice* choices);
  static void route_by_sigmoids(const op::Experts& op, float* scores, std::vector<Ranked>& top,
                                Choice* choices);
  void route(const op::Experts& op, int rows, Rows scores);
  void group(int experts);
  void multiply(const std::vector<MatrixRef>& matrices, Rows in, Rows out);

  Pool& pool_;
  const PackedWeights& weights_;
  std::vector<Choice> choices_;  // each row's, the best first
  std::vector<int> starts_;      // of each expert's grouped rows
  Pages outer_, inner_;
  Products products_;
};

}  // namespace logitd
