#pragma once

#include <cstdint>
#include <utility>
#include <vector>

namespace logitd {

// A path through the cache, of which the positions from `start` on are computed in this step.
struct Segment {
  const int32_t* tokens;
  const int32_t* slots;
  int length;
  int start;

  // The rest is for recurrent layers, which go through a step's segments in order. So one may
  // resume from a state that an earlier one saved, or overwrite one that an earlier one read.
  int repeated = 0;  // leading rows that are cached, and run only to bring the state forward
  int state = -1;    // the one that holds the first `start` tokens, unless that is none
  std::vector<std::pair<int, int>> saves = {};  // after so many tokens, rising, into that state

  int adapter = 0;  // 0 for the base

  // The logit lens: unless it is negative, the layer whose input goes to the final norm.
  int lens = -1;
  // Layers whose inputs are copied out, as [tap][row][column].
  std::vector<int> taps = {};
  float* tapped = nullptr;
};

}  // namespace logitd
