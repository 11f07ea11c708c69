#include "integer_attention.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "require.h"

namespace logitd {

IntegerAttention::IntegerAttention(Pool& pool, Heads heads)
    : Attention(pool, heads, kRun, record_floats(heads.size)) {
  require(heads.size <= kLargestHead, "a head of over 1,024 dimensions needs --dtype float32");
}

void IntegerAttention::store(int layer, int slot, float* keys, const float* values) {
  if (size_t(layer) < centres_.size()) {
    const std::vector<float>& centre = centres_[layer];
    for (size_t i = 0; i < centre.size(); ++i) keys[i] -= centre[i];
  }
  const int64_t at = cache_.offset(slot);
  for (int head = 0, size = heads_.size; head < heads_.key_values; ++head) {
    kernels_.round_key_and_value(keys + head * size, values + head * size, size,
                                 cache_.keys(layer, head) + at, cache_.values(layer, head) + at);
  }
}

std::vector<float> IntegerAttention::cached_keys(int layer, int slot) const {
  std::vector<float> keys;
  for (int head = 0; head < heads_.key_values; ++head) {
    const float* record = cache_.keys(layer, head) + cache_.offset(slot);
    for (int d = 0; d < heads_.size; ++d) {
      int16_t code;
      std::memcpy(&code, reinterpret_cast<const std::byte*>(record) + 2 * d, sizeof code);
      keys.push_back(code * record[record_floats(heads_.size) - 1]);
    }
  }
  return keys;
}

void IntegerAttention::centre_keys(int layer, std::vector<float> centre) {
  centres_.resize(std::max<size_t>(centres_.size(), layer + 1));
  centres_[layer] = std::move(centre);
}

void IntegerAttention::reserve(int most_rows, int longest) {
  const Queries largest{most_rows, heads_.group(), nullptr, heads_.size, 0, 0, 0, nullptr, nullptr};
  scratch_floats_ = largest.scratch_floats(), softmax_floats_ = largest.softmax_floats();
  stretches_ = (longest + kStretch - 1) / kStretch;
  in_parts_ = is_uneven() && stretches_ > 1;
  scratch_.reserve_floats(scratch_floats_ * pool_.threads());
  softmaxes_.reserve_floats(softmax_floats_ *
                            (in_parts_ ? task_count() * stretches_ : 2 * pool_.threads()));
}

IntegerAttention::Task IntegerAttention::task(const op::Attention& op, int layer, int index,
                                              int thread) const {
  const Bundle& bundle = plan_.bundles[index % plan_.bundles.size()];
  const int head = int(index / plan_.bundles.size()), group = heads_.group();
  return {bundle, layer, head,
          {bundle.rows, group, &plan_.lengths[bundle.first], heads_.size, op.window, op.scale,
           op.soft_cap, op.sinks.empty() ? nullptr : &op.sinks[head * group],
           scratch_.floats() + thread * scratch_floats_}};
}

// Calls use(pointers) with the task's place in each of its rows.
template <class Use>
void IntegerAttention::with_rows(const Task& task, Rows rows, const Use& use) const {
  float* pointers[kTaskQueries];
  for (int r = 0; r < task.bundle.rows; ++r) {
    pointers[r] =
        rows[plan_.rows[task.bundle.first + r]] + task.head * heads_.group() * heads_.size;
  }
  use(pointers);
}

// Begins a softmax, and returns whether any row sees a position of the stretch.
bool IntegerAttention::attend_stretch(const Task& task, int stretch, float* softmax) const {
  bool seen = false;
  for (size_t index = task.bundle.first_span; index < task.bundle.end_span; ++index) {
    const Span& span = plan_.spans[index];
    const int begin = std::max(first_seen(span, task.job.window) / kRun * kRun, stretch * kStretch);
    const int end = std::min(span.end, (stretch + 1) * kStretch);
    if (begin >= end) continue;
    if (!std::exchange(seen, true)) kernels_.begin_softmax(task.job, softmax);
    kernels_.attend(
        task.job,
        {cache_.keys(task.layer, task.head), cache_.values(task.layer, task.head),
         &offsets_[span.path], span.first - task.bundle.first, span.rows, begin, end},
        softmax);
  }
  return seen;
}

void IntegerAttention::attend(const op::Attention& op, int layer, Rows in, Rows out) {
  const auto round_queries = [&](const Task& task) {
    with_rows(task, in, [&](float* const* rows) { kernels_.round_queries(task.job, rows); });
  };
  // One stream has too few heads to share out evenly, so its stretches are tasks of their own.
  if (in_parts_) {
    pool_.run(task_count() * stretches_, [&](int index, int thread) {
      const Task part = task(op, layer, index / stretches_, thread);
      round_queries(part);
      if (!attend_stretch(part, index % stretches_, softmax(index))) {
        kernels_.begin_softmax(part.job, softmax(index));
      }
    });
  }
  pool_.run(task_count(), [&](int index, int thread) {
    const Task whole = task(op, layer, index, thread);
    if (!in_parts_) round_queries(whole);
    // Merging the first into an empty softmax would leave it as it is.
    float* merged = nullptr;
    for (int stretch = 0; stretch < stretches_; ++stretch) {
      float* next = softmax(in_parts_ ? index * stretches_ + stretch : 2 * thread + bool(merged));
      if (!in_parts_ && !attend_stretch(whole, stretch, next)) continue;
      if (merged) kernels_.merge_softmax(whole.job, next, merged);
      else merged = next;
    }
    with_rows(whole, out,
              [&](float* const* rows) { kernels_.finish_softmax(whole.job, merged, rows); });
  });
}

}  // namespace logitd
