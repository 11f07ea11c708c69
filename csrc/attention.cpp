#include "attention.h"

#include <algorithm>

namespace logitd {
namespace {

// Enough queries to pay for transposing the keys.
constexpr int kTaskQueries = 48;
// From this length on, a few tasks are worth the extra hand-offs of cutting them up.
constexpr int kPositionsWorthParts = 256;

}  // namespace

void Attention::plan(const std::vector<Segment>& segments) {
  const int task_rows = std::max(1, kTaskQueries / heads_.group());
  offsets_.clear();
  tasks_.clear();
  int row = 0, longest = 0, most_rows = 0;
  for (const Segment& segment : segments) {
    for (int head = 0; head < heads_.key_values; ++head) {
      for (int position = segment.start; position < segment.length; position += task_rows) {
        const int rows = std::min(task_rows, segment.length - position);
        tasks_.push_back({offsets_.size(), row + position - segment.start, position, rows, head});
        most_rows = std::max(most_rows, rows);
      }
    }
    for (int i = 0; i < segment.length; ++i) offsets_.push_back(cache_.offset(segment.slots[i]));
    offsets_.resize(offsets_.size() + kOffsetsPadding, offsets_.back());
    row += segment.length - segment.start;
    longest = std::max(longest, segment.length);
  }
  const size_t threads = pool_.threads(), width = heads_.padded_size();
  in_parts_ = threads > 1 && tasks_.size() < 4 * threads && tasks_.size() % threads != 0 &&
              longest >= kPositionsWorthParts;
  scores_stride_ = Rows::stride_for(longest + kPanel);
  const size_t queries = size_t(most_rows) * heads_.group();
  scratch_floats_ = kPanel * width + queries * (2 * width + scores_stride_) + round_up(queries, 32);
  scratch_.reserve_floats(scratch_floats_ * std::max(threads, in_parts_ ? tasks_.size() : 0));
}

// Scratch holds a panel of keys, then the queries, outputs, scores and totals.
Attend Attention::prepare(const op::Attention& op, int layer, const Task& task, Rows in,
                          float* scratch) const {
  const int width = heads_.padded_size(), group = heads_.group(), count = task.positions * group;
  float* queries = scratch + kPanel * width;
  float* out = queries + count * width;
  float* scores = out + count * width;
  for (int q = 0; q < count; ++q) {
    const float* from = in[task.row + q / group] + (task.head * group + q % group) * heads_.size;
    std::fill(std::copy_n(from, heads_.size, queries + q * width), queries + (q + 1) * width, 0.f);
  }
  const float* sinks = op.sinks.empty() ? nullptr : &op.sinks[task.head * group];
  return {cache_.keys(layer, task.head), cache_.values(layer, task.head), &offsets_[task.offsets],
          width, task.position, task.positions, group, op.window, op.scale, op.soft_cap, sinks,
          queries, scores, scores_stride_, scores + count * scores_stride_, out};
}

void Attention::finish(const Attend& job, const Task& task, int begin, int end, Rows out) const {
  kernels().mix_values(job, begin, end);
  end = std::min(end, heads_.size);
  for (int q = 0; q < job.queries_count(); ++q) {
    const float* from = job.out + q * job.width;
    float* to = out[task.row + q / job.group] + (task.head * job.group + q % job.group) * heads_.size;
    const float total = job.totals[q];
    for (int d = begin; d < end; ++d) to[d] = from[d] / total;
  }
}

void Attention::attend(const op::Attention& op, int layer, Rows in, Rows out) {
  if (in_parts_) return attend_in_parts(op, layer, in, out);
  const Kernels& kernel = kernels();
  pool_.run(int(tasks_.size()), [&](int index, int thread) {
    const Attend job = prepare(op, layer, tasks_[index], in, scratch(thread));
    const int queries = job.queries_count();
    kernel.score_keys(job, job.begin(0), job.end(queries - 1), scratch(thread));
    for (int q = 0; q < queries; ++q) kernel.softmax(job, q);
    finish(job, tasks_[index], 0, job.width, out);
  });
}

// One stream has too few heads to share out evenly, so each pass is cut up where its sums allow.
void Attention::attend_in_parts(const op::Attention& op, int layer, Rows in, Rows out) {
  const Kernels& kernel = kernels();
  const int count = int(tasks_.size()), parts = pool_.threads();
  std::vector<Attend> jobs;
  for (int i = 0; i < count; ++i) jobs.push_back(prepare(op, layer, tasks_[i], in, scratch(i)));

  pool_.run(count * parts, [&](int index, int thread) {
    const Attend& job = jobs[index / parts];
    const int first = job.begin(0), last = job.end(job.queries_count() - 1);
    const int step = int(round_up((last - first + parts - 1) / parts, kPanel));
    const int begin = first + index % parts * step;
    kernel.score_keys(job, begin, std::min(begin + step, last), scratch(thread));
  });
  pool_.run(count * parts, [&](int index, int) {
    const Attend& job = jobs[index / parts];
    for (int q = index % parts; q < job.queries_count(); q += parts) kernel.softmax(job, q);
  });
  const int width = heads_.padded_size();
  const int step = int(round_up((width + parts - 1) / parts, kPanel));
  const int strips = (width + step - 1) / step;
  pool_.run(count * strips, [&](int index, int) {
    const int begin = index % strips * step, task = index / strips;
    finish(jobs[task], tasks_[task], begin, std::min(begin + step, width), out);
  });
}

}  // namespace logitd
