// What attention shares on both kinds of cache: storing records, and finding a block's queries.
#pragma once

#include "../../integer/softmax.h"
#include "../../rope.h"
#include "operands.h"
#include "tiles.h"

namespace logitd::cuda {
namespace {

// A warp writes the record whose dimensions are x(d). It returns the scale of any codes.
template <Limit By, class Dimension>
LOGITD_INLINE float write_record(const Records& to, size_t index, int size, Dimension x) {
  if (!to.scales) {
    for (int d = lane(); d < size; d += kWarp) to.floats(index)[d] = x(d);
    return 0;
  }
  const Rounding rounding = warp_rounding<By, int16_t>([&](auto body) {
    for (int d = lane(); d < size; d += kWarp) body(x(d));
  });
  for (int d = lane(); d < to.width; d += kWarp) {
    const int32_t code = d < size ? code_of(x(d), rounding) : 0;
    to.codes(index)[d] = std::byte(code >> 8 & 255);
    to.codes(index)[to.width + d] = std::byte(code & 255);
  }
  return rounding.scale;
}

void run(const StoreHeads& job) {
  const int row = blockIdx.x, task = blockIdx.y * (StoreHeads::kThreads / kWarp) + warp();
  const auto turn = [&](const float* head, int d) {
    if (d >= 2 * job.pairs) return head[d];
    const Turned both = turned(job.rope[row], job.pairs, d < job.pairs ? d : d - job.pairs, head);
    return d < job.pairs ? both.first : both.second;
  };
  const bool writes_scale = job.queries.scales && lane() == 0;
  if (task < job.heads) {
    const size_t index = size_t(row) * job.heads + task;
    const float scale = write_record<Limit::Norm>(job.queries, index, job.size, [&](int d) {
      return turn(job.new_queries[row] + task * job.size, d);
    });
    if (writes_scale) job.queries.scales[index] = scale * query_factor(job.scale, job.soft_cap);
    return;
  }
  const int head = task - job.heads, first = head * job.size;
  if (head >= job.key_heads || !job.new_keys.data || job.slots[row] < 0) return;
  const size_t index = head * job.capacity + job.slots[row];
  float key_scale = write_record<Limit::Norm>(job.keys, index, job.size, [&](int d) {
    const float key = turn(job.new_keys[row] + first, d);
    return job.centre ? key - job.centre[first + d] : key;
  });
  float value_scale = write_record<Limit::Largest>(
      job.values, index, job.size, [&](int d) { return job.new_values[row][first + d]; });
  pass_on_overflow(key_scale, value_scale);
  if (writes_scale) job.keys.scales[index] = key_scale, job.values.scales[index] = value_scale;
}

struct Query {
  // Whether a span is part of its path.
  LOGITD_INLINE bool is_in(const Span& span) const {
    return uint32_t(place - span.first) < uint32_t(span.rows);
  }

  int place;  // of its row in the plan, or negative if the block has no such query
  int head, begin, end;
  size_t record;
  float *work, *out;
};

LOGITD_INLINE Query query_at(const Attending& job, int place, int head) {
  const int row = job.rows[place], end = job.lengths[place];
  return {place,
          head,
          job.window ? greater(end - job.window, 0) : 0,
          end,
          size_t(row) * job.heads + head,
          job.work[size_t(place - job.first_row) * job.heads + head],
          job.out[row] + head * job.size};
}

// In a grid of queries.
LOGITD_INLINE Query own_query(const Attending& job) {
  return query_at(job, job.first_row + blockIdx.x / job.heads, blockIdx.x % job.heads);
}

// In a grid of bundles. Past the last query come copies of it that are in no span.
LOGITD_INLINE Query query_of_bundle(const Attending& job, int key_head, int index) {
  const Bundle& bundle = job.bundles[blockIdx.x];
  const int group = job.group(), own = lesser(index, bundle.rows * group - 1);
  Query query = query_at(job, bundle.first + own / group, key_head * group + own % group);
  if (own < index) query.place = -1;
  return query;
}

// Calls body(span, first) for each run of `kRun` positions from `begin` to `end` that a query of
// this block's bundle sees. A query's runs come in order.
template <class Body>
LOGITD_INLINE void each_run(const Attending& job, int begin, int end, Body body) {
  const Bundle bundle = job.bundles[blockIdx.x];
  for (size_t index = bundle.first_span; index < bundle.end_span; ++index) {
    const Span span = job.spans[index];
    if (span.begin >= end || span.end <= begin) continue;
    const int seen = span.first_seen(job.lengths, job.window) / kRun * kRun;
    for (int first = greater(seen, begin); first < lesser(span.end, end); first += kRun) {
      body(span, first);
    }
  }
}

// Past a span's end it is that of its last position, which is then masked.
LOGITD_INLINE size_t record_at(const Attending& job, const Span& span, int key_head, int position) {
  return key_head * job.capacity + job.slots[span.path + lesser(position, span.end - 1)];
}

}  // namespace
}  // namespace logitd::cuda
