#include "attention_plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace logitd {
namespace {

int common_slots(const Segment& a, const Segment& b) {
  return int(std::mismatch(a.slots, a.slots + a.length, b.slots, b.slots + b.length).first -
             a.slots);
}

}  // namespace

// In the order of a depth-first walk, which makes neighbours of the paths that share most.
std::vector<AttentionPlan::Piece> AttentionPlan::cut(const std::vector<Segment>& segments,
                                                     int most_rows, Sizes sizes) {
  std::vector<std::pair<const Segment*, int>> walk;
  int row = 0;
  for (const Segment& segment : segments) {
    walk.emplace_back(&segment, row);
    row += segment.length - segment.start;
  }
  std::sort(walk.begin(), walk.end(), [](const auto& left, const auto& right) {
    const Segment &a = *left.first, &b = *right.first;
    return std::lexicographical_compare(a.slots, a.slots + a.length, b.slots, b.slots + b.length);
  });

  slots.clear(), rows.clear(), lengths.clear();
  std::vector<Piece> pieces;
  const Segment* previous = nullptr;
  for (const auto& [segment, first_row] : walk) {
    int shared = previous ? common_slots(*previous, *segment) : 0;
    shared -= shared % sizes.span_step;
    for (int i = 0; i < segment->length - segment->start; ++i) {
      if (i % most_rows == 0) {
        pieces.push_back({slots.size(), int(rows.size()), 0, std::exchange(shared, 0)});
      }
      ++pieces.back().rows;
      rows.push_back(first_row + i);
      lengths.push_back(segment->start + i + 1);
    }
    slots.insert(slots.end(), segment->slots, segment->slots + segment->length);
    slots.insert(slots.end(), sizes.padding, segment->slots[segment->length - 1]);
    previous = segment;
  }
  return pieces;
}

// What all of the pieces share from `begin` on, and then the same for each branch of that fork.
void AttentionPlan::add_spans(const Piece* first, const Piece* last, int begin) {
  const int count = last[-1].first + last[-1].rows - first->first;
  int end = lengths[first->first + first->rows - 1];
  for (const Piece* piece = first + 1; piece < last; ++piece) end = std::min(end, piece->shared);
  spans.push_back({first->path, first->first, count, begin, end});
  if (first + 1 == last) return;
  for (const Piece* next; first < last; first = next) {
    next = std::find_if(first + 1, last, [&](const Piece& piece) { return piece.shared == end; });
    add_spans(first, next, end);
  }
}

void AttentionPlan::make(const std::vector<Segment>& segments, const Heads& heads, Sizes sizes) {
  const int task_rows = std::max(1, sizes.task_queries / heads.group());
  const std::vector<Piece> pieces = cut(segments, task_rows, sizes);
  const auto work = [&](int first, int count) {
    return std::accumulate(&lengths[first], &lengths[first] + count, size_t(0));
  };
  // A task that is more than one worker's share would leave the others idle.
  const size_t most_work = work(0, int(rows.size())) * heads.key_values / sizes.workers;

  spans.clear(), bundles.clear();
  for (const Piece *first = pieces.data(), *end = first + pieces.size(), *last; first < end;
       first = last) {
    int count = first->rows;
    for (last = first + 1; last < end && last->shared; count += last++->rows) {
      const int more = count + last->rows;
      if (more > task_rows || work(first->first, more) > most_work) break;
    }
    const size_t first_span = spans.size();
    add_spans(first, last, 0);
    bundles.push_back({first->first, count, first_span, spans.size()});
  }
}

}  // namespace logitd
