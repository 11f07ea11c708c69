#include "float_attention.h"

#include <algorithm>

namespace logitd {
namespace {

// From this length on, a few tasks are worth the extra hand-offs of cutting them up.
constexpr int kPositionsWorthParts = 256;

}  // namespace

void FloatAttention::store(int layer, int slot, float* keys, const float* values) {
  const int64_t at = cache_.offset(slot);
  for (int head = 0, size = heads_.size; head < heads_.key_values; ++head) {
    std::copy_n(keys + head * size, size, cache_.keys(layer, head) + at);
    std::copy_n(values + head * size, size, cache_.values(layer, head) + at);
  }
}

void FloatAttention::reserve(int most_rows, int longest) {
  in_parts_ = is_uneven() && longest >= kPositionsWorthParts;
  scores_stride_ = Rows::stride_for(longest + kPanel);
  const size_t queries = size_t(most_rows) * heads_.group();
  scratch_floats_ = key_floats() + queries * (2 * width_ + scores_stride_) + round_up(queries, 32);
  scratch_.reserve_floats(scratch_floats_ *
                          std::max(pool_.threads(), in_parts_ ? task_count() : 0));
}

// Scratch holds a tile's panels of keys, then the queries, outputs, scores and totals.
FloatAttention::Task FloatAttention::prepare(const op::Attention& op, int layer, int index,
                                             Rows in, float* scratch) const {
  const Bundle& bundle = plan_.bundles[index % plan_.bundles.size()];
  const int head = int(index / plan_.bundles.size());
  const int width = width_, group = heads_.group(), count = bundle.rows * group;
  float* queries = scratch + key_floats();
  float* out = queries + count * width;
  float* scores = out + count * width;
  for (int q = 0; q < count; ++q) {
    const float* from = in[plan_.rows[bundle.first + q / group]];
    from += (head * group + q % group) * heads_.size;
    std::fill(std::copy_n(from, heads_.size, queries + q * width), queries + (q + 1) * width, 0.f);
  }
  std::fill(out, scores, 0.f);
  const float* sinks = op.sinks.empty() ? nullptr : &op.sinks[head * group];
  return {bundle,
          head,
          {cache_.keys(layer, head), cache_.values(layer, head), nullptr, width,
           &plan_.lengths[bundle.first], bundle.rows, group, op.window, op.scale, op.soft_cap,
           sinks, queries, scores, scores_stride_, scores + count * scores_stride_, out}};
}

// Calls body(job, begin, end) with each span's rows, and the positions in a window of any of them.
template <class Body>
void FloatAttention::each_span(const Task& task, const Body& body) const {
  for (size_t index = task.bundle.first_span; index < task.bundle.end_span; ++index) {
    const Span& span = plan_.spans[index];
    Attend job = task.job;
    const int skipped = (span.first - task.bundle.first) * job.group;
    job.offsets = &offsets_[span.path];
    job.lengths = &plan_.lengths[span.first];
    job.rows = span.rows;
    job.queries += skipped * job.width;
    job.scores += skipped * job.scores_stride;
    job.out += skipped * job.width;
    const int begin = first_seen(span, job.window);
    if (begin < span.end) body(job, begin, span.end);
  }
}

// Parts and spans meet at whole panels, so that none writes over another's scores.
void FloatAttention::score(const Task& task, int part, int parts, float* panels) const {
  each_span(task, [&](const Attend& job, int begin, int end) {
    const int first = begin / kPanel, count = (end + kPanel - 1) / kPanel - first;
    const auto edge = [&](int64_t i) { return int(first + count * i / parts) * kPanel; };
    kernels().score_keys(job, edge(part), std::min(edge(part + 1), end), panels);
  });
}

void FloatAttention::finish(const Task& task, int begin_dimension, int end_dimension,
                            Rows out) const {
  each_span(task, [&](const Attend& job, int begin, int end) {
    kernels().mix_values(job, begin, end, begin_dimension, end_dimension);
  });
  const Attend& job = task.job;
  end_dimension = std::min(end_dimension, heads_.size);
  for (int q = 0; q < job.queries_count(); ++q) {
    const float* from = job.out + q * job.width;
    float* to = out[plan_.rows[task.bundle.first + q / job.group]];
    to += (task.head * job.group + q % job.group) * heads_.size;
    const float total = job.totals[q];
    for (int d = begin_dimension; d < end_dimension; ++d) to[d] = from[d] / total;
  }
}

void FloatAttention::attend(const op::Attention& op, int layer, Rows in, Rows out) {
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
void FloatAttention::attend_in_parts(const op::Attention& op, int layer, Rows in, Rows out) {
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
  const int step = int(round_up((width_ + parts - 1) / parts, kPanel));
  const int strips = (width_ + step - 1) / step;
  pool_.run(count * strips, [&](int index, int) {
    const int begin = index % strips * step;
    finish(tasks[index / strips], begin, std::min(begin + step, width_), out);
  });
}

}  // namespace logitd
