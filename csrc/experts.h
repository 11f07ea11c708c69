#pragma once

#include <vector>

#include "graph.h"

namespace logitd {

// Runs mixtures of experts. Rows are grouped by expert, so that each expert's weights are read once
// in a step, and only if a row chose it.
class Experts {
 public:
  explicit Experts(Pool& pool) : pool_(pool) {}

  void run(const op::Experts& op, int rows, Rows scores, Rows in, Rows out);

 private:
  struct Choice {
    int expert;
    float weight;
    int place;  // its row among the grouped ones
  };

  void route(const op::Experts& op, int rows, Rows scores);
  void group(int experts);
  void multiply(const std::vector<Projection>& projections, Rows in, Rows out);

  Pool& pool_;
  std::vector<Choice> choices_;  // each row's, the best first
  std::vector<int> starts_;      // of each expert's grouped rows
  Pages outer_, inner_;
  Products products_;
};

}  // namespace logitd
