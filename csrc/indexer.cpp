#include "indexer.h"

#include <algorithm>

#include "distribution.h"
#include "rope.h"

namespace logitd {
namespace {

// Enough queries to pay for rearranging the keys.
constexpr int kTaskQueries = 48;

int padded_size(const op::Index& index) { return int(round_up(index.keys.width, kPanel)); }
int task_rows(const op::Index& index) { return std::max(1, kTaskQueries / index.heads()); }
size_t panel_floats(const op::Index& index) {
  return size_t(kernels().tile_panels) * kPanel * padded_size(index);
}

}  // namespace

Indexer::Indexer(Pool& pool, const Graph& graph)
    : pool_(pool), layer_offsets_(graph.kv_layers.size()) {
  for (const Operation& operation : graph.operations) {
    const auto* op = std::get_if<op::Attention>(&operation);
    if (!op || !op->index) continue;
    layer_offsets_[op->kv_layer] = slot_floats_;
    slot_floats_ += padded_size(*op->index);
  }
}

void Indexer::allocate(int slots) {
  keys_ = Pages(slots * slot_bytes());
  slots_ = slots;
}

// A layer's keys lie together, as they are read together.
float* Indexer::key(const op::Attention& op, int slot) const {
  return keys_.floats() + layer_offsets_[op.kv_layer] * slots_ +
         size_t(slot) * padded_size(*op.index);
}

void Indexer::plan(const std::vector<Segment>& segments) {
  segments_ = &segments;
  rows_.clear();
  if (slot_floats_ == 0) return;
  for (const Segment& segment : segments) {
    for (int i = segment.start; i < segment.length; ++i) rows_.push_back({&segment, i});
  }
}

void Indexer::store(const op::Attention& op, const IndexRows& at) {
  const op::Index& index = *op.index;
  const int size = index.keys.width;
  // A block's other keys may come from any row of this step, so they are all stored first.
  for (bool ends_block : {false, true}) {
    pool_.run_rows(int(rows_.size()), [&](int row, int) {
      const auto [segment, position] = rows_[row];
      if (position - segment->start < segment->repeated) return;
      if (((position + 1) % index.block == 0) != ends_block) return;
      float* own = key(op, segment->slots[position]);
      std::copy_n(at.keys[row], size, own);
      if (!ends_block) return;
      for (int back = 1; back < index.block; ++back) {
        kernels().scale(key(op, segment->slots[position - back]), size, 1, true, own);
      }
      kernels().scale(own, size, 1 / float(index.block), false, own);
      kernels().normalise(own, size, index.key_norm.data(), nullptr, index.epsilon, false, false,
                          own);
      rotate(at.block_rope[row], index.block_rope.width / 2, own, 1, size);
    });
  }
}

void Indexer::cut(const op::Attention& op) {
  const op::Index& index = *op.index;
  const int longest_whole = index.most_positions();
  tasks_.clear(), offsets_.clear(), paths_.clear();
  int row = 0, most_blocks = 0;
  for (const Segment& segment : *segments_) {
    const int first = std::clamp(longest_whole, segment.start, segment.length);
    if (first > segment.start) paths_.push_back({nullptr, segment.slots, first, segment.start});
    row += first - segment.start;
    if (first == segment.length) continue;
    for (int i = first; i < segment.length; i += task_rows(index)) {
      const int rows = std::min(task_rows(index), segment.length - i);
      tasks_.push_back({row, rows, paths_.size(), offsets_.size()});
      paths_.resize(paths_.size() + rows);
      row += rows;
    }
    for (int last = index.block - 1; last < segment.length; last += index.block) {
      offsets_.push_back(key(op, segment.slots[last]) - keys_.floats());
    }
    offsets_.resize(offsets_.size() + kOffsetsPadding, offsets_.back());
    most_blocks = std::max(most_blocks, segment.length / index.block);
  }
  scores_stride_ = Rows::stride_for(most_blocks + kPanel);
}

// A block's score is the sum over the heads of those that are positive. Ties go to the earlier.
void Indexer::choose(const op::Attention& op, const IndexRows& at, const Task& task,
                     float* scratch) {
  const op::Index& index = *op.index;
  const int heads = index.heads(), size = index.keys.width, block = index.block;
  Attend job{};
  job.values = job.keys = keys_.floats();
  job.offsets = &offsets_[task.offsets];
  job.width = padded_size(index), job.rows = task.rows, job.group = heads;
  float* queries = scratch + panel_floats(index);
  job.queries = queries;
  job.scores = queries + job.queries_count() * job.width, job.scores_stride = scores_stride_;
  std::fill(queries, job.scores, 0.f);
  for (int q = 0; q < job.queries_count(); ++q) {
    const int row = task.row + q / heads;
    std::copy_n(at.queries[row] + q % heads * size, size, queries + q * job.width);
    rotate(at.query_rope[row], index.block_rope.width / 2, queries + q * job.width, 1, size);
  }
  kernels().score_keys(job, 0, (rows_[task.row].position + task.rows) / block, scratch);

  std::vector<Ranked> top;
  for (int r = 0; r < task.rows; ++r) {
    const auto [segment, position] = rows_[task.row + r];
    const int blocks = (position + 1) / block;
    float* sums = job.scores + r * heads * scores_stride_;
    for (int head = 0; head < heads; ++head) {
      float* scores = sums + head * scores_stride_;
      kernels().activate(Activation::Relu, scores, nullptr, blocks, scores);
      if (head > 0) kernels().scale(scores, blocks, 1, true, sums);
    }
    select_top(sums, blocks, 0, index.budget, top);
    // Scores are not finite only if the model overflowed, and then any block shows it.
    if (top.empty()) top.push_back({0, blocks - 1});
    std::sort(top.begin(), top.end(), [](Ranked a, Ranked b) { return a.id < b.id; });
    int32_t* const slots = &chosen_[size_t(task.row + r) * index.most_positions()];
    int32_t* end = slots;
    for (Ranked each : top) end = std::copy_n(segment->slots + each.id * block, block, end);
    end = std::copy(segment->slots + blocks * block, segment->slots + position + 1, end);
    paths_[task.path + r] = {nullptr, slots, int(end - slots), int(end - slots) - 1};
  }
}

const std::vector<Segment>* Indexer::select(const op::Attention& op, const IndexRows& at) {
  const op::Index& index = *op.index;
  store(op, at);
  cut(op);
  if (tasks_.empty()) return nullptr;
  chosen_.resize(rows_.size() * index.most_positions());
  const size_t queries = size_t(task_rows(index)) * index.heads();
  const size_t floats = panel_floats(index) + queries * (padded_size(index) + scores_stride_);
  float* scratch = scratch_.reserve_floats(floats * pool_.threads());
  pool_.run(int(tasks_.size()), [&](int task, int thread) {
    choose(op, at, tasks_[task], scratch + thread * floats);
  });
  return &paths_;
}

}  // namespace logitd
