// The parts of an `AttentionPlan`. In each, `first` counts within the plan's rows.
#pragma once

#include <cstddef>

namespace logitd {

// Positions at which the paths of some rows have the same slots.
struct Span {
  size_t path;  // where one of those paths begins, among the plan's slots
  int first, rows, begin, end;

  // The first position that is in the window of any of its rows. `lengths` are the plan's.
  int first_seen(const int* lengths, int window) const {
    if (!window) return begin;
    int shortest = lengths[first];
    for (int i = first + 1; i < first + rows; ++i) {
      shortest = lengths[i] < shortest ? lengths[i] : shortest;
    }
    return shortest - window > begin ? shortest - window : begin;
  }
};

// The rows that run as one task for each key-value head. A row's spans come by position.
struct Bundle {
  int first, rows;
  size_t first_span, end_span;
};

}  // namespace logitd
