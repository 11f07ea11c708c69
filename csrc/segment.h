#pragma once

#include <cstdint>

namespace logitd {

// A path through the cache, of which the positions from `start` on are computed in this step.
struct Segment {
  const int32_t* tokens;
  const int32_t* slots;
  int length;
  int start;
};

}  // namespace logitd
