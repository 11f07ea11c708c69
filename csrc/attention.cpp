#include "attention.h"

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
std::vector<Attention::Piece> Attention::cut(const std::vector<Segment>& segments, int most_rows) {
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

  offsets_.clear();
  rows_.clear();
  lengths_.clear();
  std::vector<Piece> pieces;
  const Segment* previous = nullptr;
  for (const auto& [segment, first_row] : walk) {
    int shared = previous ? common_slots(*previous, *segment) / span_step_ * span_step_ : 0;
    for (int i = 0; i < segment->length - segment->start; ++i) {
      if (i % most_rows == 0) {
        pieces.push_back({offsets_.size(), int(rows_.size()), 0, std::exchange(shared, 0)});
      }
      ++pieces.back().rows;
      rows_.push_back(first_row + i);
      lengths_.push_back(segment->start + i + 1);
    }
    for (int i = 0; i < segment->length; ++i) offsets_.push_back(cache_.offset(segment->slots[i]));
    offsets_.resize(offsets_.size() + kOffsetsPadding, offsets_.back());
    previous = segment;
  }
  return pieces;
}

// What all of the pieces share from `begin` on, and then the same for each branch of that fork.
void Attention::add_spans(const Piece* first, const Piece* last, int begin) {
  const int rows = last[-1].first + last[-1].rows - first->first;
  int end = lengths_[first->first + first->rows - 1];
  for (const Piece* piece = first + 1; piece < last; ++piece) end = std::min(end, piece->shared);
  spans_.push_back({first->offsets, first->first, rows, begin, end});
  if (first + 1 == last) return;
  for (const Piece* next; first < last; first = next) {
    next = std::find_if(first + 1, last, [&](const Piece& piece) { return piece.shared == end; });
    add_spans(first, next, end);
  }
}

void Attention::plan(const std::vector<Segment>& segments) {
  const int task_rows = std::max(1, kTaskQueries / heads_.group());
  const std::vector<Piece> pieces = cut(segments, task_rows);
  const auto work = [&](int first, int rows) {
    return std::accumulate(&lengths_[first], &lengths_[first] + rows, size_t(0));
  };
  // A task that is more than one thread's share would leave the others idle.
  const size_t threads = pool_.threads();
  const size_t most_work = work(0, int(rows_.size())) * heads_.key_values / threads;

  spans_.clear();
  bundles_.clear();
  int most_rows = 0;
  for (const Piece *first = pieces.data(), *end = first + pieces.size(), *last; first < end;
       first = last) {
    int rows = first->rows;
    for (last = first + 1; last < end && last->shared; rows += last++->rows) {
      if (rows + last->rows > task_rows || work(first->first, rows + last->rows) > most_work) break;
    }
    const size_t first_span = spans_.size();
    add_spans(first, last, 0);
    bundles_.push_back({first->first, rows, first_span, spans_.size()});
    most_rows = std::max(most_rows, rows);
  }
  reserve(most_rows, *std::max_element(lengths_.begin(), lengths_.end()));
}

int Attention::first_seen(const Span& span, int window) const {
  const int* lengths = &lengths_[span.first];
  return std::max(span.begin,
                  window ? *std::min_element(lengths, lengths + span.rows) - window : 0);
}

}  // namespace logitd
