#include "attention.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace logitd {
namespace {

// Enough queries to pay for transposing the keys.
constexpr int kTaskQueries = 48;
// From this length on, a few tasks are worth the extra hand-offs of cutting them up.
constexpr int kPositionsWorthParts = 256;

int common_slots(const Segment& a, const Segment& b) {
  return int(std::mismatch(a.slots, a.slots + a.length, b.slots, b.slots + b.length).first - a.slots);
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
    int shared = previous ? common_slots(*previous, *segment) / kPanel * kPanel : 0;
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

  const int longest = *std::max_element(lengths_.begin(), lengths_.end());
  const size_t tasks = task_count(), width = cache_.padded_size();
  in_parts_ = threads > 1 && tasks < 4 * threads && tasks % threads != 0 &&
              longest >= kPositionsWorthParts;
  scores_stride_ = Rows::stride_for(longest + kPanel);
  const size_t queries = size_t(most_rows) * heads_.group();
  scratch_floats_ = key_floats() + queries * (2 * width + scores_stride_) + round_up(queries, 32);
  scratch_.reserve_floats(scratch_floats_ * std::max(threads, in_parts_ ? tasks : 0));
}

// Scratch holds a tile's panels of keys, then the queries, outputs, scores and totals.
Attention::Task Attention::prepare(const op::Attention& op, int layer, int index, Rows in,
                                   float* scratch) const {
  const Bundle& bundle = bundles_[index % bundles_.size()];
  const int head = int(index / bundles_.size());
  const int width = cache_.padded_size(), group = heads_.group(), count = bundle.rows * group;
  float* queries = scratch + key_floats();
  float* out = queries + count * width;
  float* scores = out + count * width;
  for (int q = 0; q < count; ++q) {
    const float* from = in[rows_[bundle.first + q / group]];
    from += (head * group + q % group) * heads_.size;
    std::fill(std::copy_n(from, heads_.size, queries + q * width), queries + (q + 1) * width, 0.f);
  }
  std::fill(out, scores, 0.f);
  const float* sinks = op.sinks.empty() ? nullptr : &op.sinks[head * group];
  return {bundle, head,
          {cache_.keys(layer, head), cache_.values(layer, head), nullptr, width,
           &lengths_[bundle.first], bundle.rows, group, op.window, op.scale, op.soft_cap, sinks,
           queries, scores, scores_stride_, scores + count * scores_stride_, out}};
}

// Calls body(job, begin, end) with each span's rows, and the positions in a window of any of them.
template <class Body>
void Attention::each_span(const Task& task, const Body& body) const {
  for (size_t index = task.bundle.first_span; index < task.bundle.end_span; ++index) {
    const Span& span = spans_[index];
    Attend job = task.job;
    const int skipped = (span.first - task.bundle.first) * job.group;
    job.offsets = &offsets_[span.offsets];
    job.lengths = &lengths_[span.first];
    job.rows = span.rows;
    job.queries += skipped * job.width;
    job.scores += skipped * job.scores_stride;
    job.out += skipped * job.width;
    const int shortest = *std::min_element(job.lengths, job.lengths + job.rows);
    const int begin = std::max(span.begin, job.window ? shortest - job.window : 0);
    if (begin < span.end) body(job, begin, span.end);
  }
}

// Parts and spans meet at whole panels, so that none writes over another's scores.
void Attention::score(const Task& task, int part, int parts, float* panels) const {
  each_span(task, [&](const Attend& job, int begin, int end) {
    const int first = begin / kPanel, count = (end + kPanel - 1) / kPanel - first;
    const auto edge = [&](int64_t i) { return int(first + count * i / parts) * kPanel; };
    kernels().score_keys(job, edge(part), std::min(edge(part + 1), end), panels);
  });
}

void Attention::finish(const Task& task, int begin_dimension, int end_dimension, Rows out) const {
  each_span(task, [&](const Attend& job, int begin, int end) {
    kernels().mix_values(job, begin, end, begin_dimension, end_dimension);
  });
  const Attend& job = task.job;
  end_dimension = std::min(end_dimension, heads_.size);
  for (int q = 0; q < job.queries_count(); ++q) {
    const float* from = job.out + q * job.width;
    float* to = out[rows_[task.bundle.first + q / job.group]];
    to += (task.head * job.group + q % job.group) * heads_.size;
    const float total = job.totals[q];
    for (int d = begin_dimension; d < end_dimension; ++d) to[d] = from[d] / total;
  }
}

void Attention::attend(const op::Attention& op, int layer, Rows in, Rows out) {
  if (in_parts_) return attend_in_parts(op, layer, in, out);
  const Kernels& kernel = kernels();
  pool_.run(task_count(), [&](int index, int thread) {
    const Task task = prepare(op, layer, index, in, scratch(thread));
    score(task, 0, 1, scratch(thread));
    for (int q = 0; q < task.job.queries_count(); ++q) kernel.softmax(task.job, q);
    finish(task, 0, task.job.width, out);
  });
}

// One stream has too few heads to share out evenly, so each pass is cut up where its sums allow.
void Attention::attend_in_parts(const op::Attention& op, int layer, Rows in, Rows out) {
  const Kernels& kernel = kernels();
  const int count = task_count(), parts = pool_.threads();
  std::vector<Task> tasks;
  for (int i = 0; i < count; ++i) tasks.push_back(prepare(op, layer, i, in, scratch(i)));

  pool_.run(count * parts, [&](int index, int thread) {
    score(tasks[index / parts], index % parts, parts, scratch(thread));
  });
  pool_.run(count * parts, [&](int index, int) {
    const Attend& job = tasks[index / parts].job;
    for (int q = index % parts; q < job.queries_count(); q += parts) kernel.softmax(job, q);
  });
  const int width = cache_.padded_size();
  const int step = int(round_up((width + parts - 1) / parts, kPanel));
  const int strips = (width + step - 1) / step;
  pool_.run(count * strips, [&](int index, int) {
    const int begin = index % strips * step;
    finish(tasks[index / strips], begin, std::min(begin + step, width), out);
  });
}

}  // namespace logitd
