// Attention on a cache of 16-bit integers. softmax.h has its arithmetic.
#pragma once

#include "attend_few.h"
#include "attend_many.h"

namespace logitd {
namespace {

template <Limit By>
LOGITD_INLINE float round_head(const float* x, int size, float* record) {
  auto* codes = reinterpret_cast<std::byte*>(record);
  int16_t found[kLargestHead];
  // Constant sizes spare the loops their remainders.
  const float scale = size == 64    ? round_block<By>(x, 64, found)
                      : size == 128 ? round_block<By>(x, 128, found)
                                    : round_block<By>(x, size, found);
  const int width = int(round_up(size, kPanel));
  for (int i = size; i < width; ++i) found[i] = 0;
  for (int i = 0; i < width; i += kPanel) std::memcpy(codes + 2 * i, found + i, 2 * kPanel);
  return scale;
}

void round_key_and_value(const float* key, const float* value, int size, float* key_record,
                         float* value_record) {
  float key_scale = round_head<Limit::Norm>(key, size, key_record);
  float value_scale = round_head<Limit::Largest>(value, size, value_record);
  pass_on_overflow(key_scale, value_scale);
  key_record[record_floats(size) - 1] = key_scale;
  value_record[record_floats(size) - 1] = value_scale;
}

void round_queries(const Queries& job, const float* const* rows) {
  const Lanes at(job);
  const float factor = query_factor(job.scale, job.soft_cap);
  int lane = 0;
  for (int r = 0; r < job.rows; ++r) {
    for (int g = 0; g < job.group; ++g, ++lane) {
      float* codes = at.spare + lane * at.words;
      at.scales[lane] = round_head<Limit::Norm>(rows[r] + g * job.size, job.size, codes) * factor;
    }
  }
  for (int first = 0, count = lane; first < at.stride; first += kLanes) {
    const float* queries[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      queries[i] = at.spare + lesser(first + i, count - 1) * at.words;
    }
    for (int word = 0; word < at.words; word += 4) {
      Vec columns[4];
      load_columns(queries, word, columns);
      for (int i = 0; i < 4; ++i) store(at.codes + (word + i) * at.stride + first, columns[i]);
    }
  }
  for (; lane < at.stride; ++lane) at.scales[lane] = 0;
}

void begin_softmax(const Queries& job, float* softmax) {
  for (int i = 0; i < job.lanes(); i += kLanes) store(softmax + i, splat(kLowest));
  std::memset(softmax + job.lanes(), 0, (job.softmax_floats() - job.lanes()) * sizeof(float));
}

// Both ways give the same bits.
void attend(const Queries& job, const KeySpan& span, float* softmax) {
  const Lanes at(job);
  const int queries = span.rows * job.group;
  for (int i = span.begin; i < lesser(span.begin + kRun, span.end); ++i) {
    at.prefetch(span.keys + span.offsets[i]);
    if (queries <= kFewQueries) at.prefetch(span.values + span.offsets[i]);
  }
  if (queries > kFewQueries) return attend_many(job, span, softmax);
  with_constant<kFewQueries>(queries,
                             [&](auto count) { FewQueries<count>(job, span).attend(softmax); });
}

void merge_softmax(const Queries& job, const float* later, float* softmax) {
  const size_t stride = job.lanes(), size = job.softmax_floats();
  for (size_t lane = 0; lane < stride; lane += kLanes) {
    const Merge merge(load(softmax + lane), load(later + lane));
    store(softmax + lane, merge.highest);
    for (size_t at = stride + lane; at < size; at += stride) {
      store(softmax + at, merge(load(softmax + at), load(later + at)));
    }
  }
}

void finish_softmax(const Queries& job, float* softmax, float* const* rows) {
  const Lanes at(job);
  float* factors = at.total(softmax);
  for (int lane = 0; lane < at.stride; lane += kLanes) {
    float sinks[kLanes] = {};
    for (int i = 0; job.sinks && i < kLanes; ++i) sinks[i] = job.sinks[(lane + i) % job.group];
    const Vec sink = load(sinks), highest = load(at.highest(softmax) + lane);
    store(factors + lane, final_factor(highest, load(factors + lane), job.sinks ? &sink : nullptr));
  }
  const int count = job.rows * job.group;
  for (int first = 0; first < job.size; first += kLanes) {
    const float* dimensions[kLanes];
    for (int i = 0; i < kLanes; ++i) dimensions[i] = at.out(softmax, first + i);
    for (int lane = 0, row = 0, g = 0; lane < count;) {
      Vec columns[4];
      load_columns(dimensions, lane, columns);
      for (int i = 0; i < 4 && lane < count; ++i, ++lane) {
        const Vec out = finished(columns[i], splat(factors[lane]));
        store_some(rows[row] + g * job.size + first, job.size - first, out);
        if (++g == job.group) g = 0, ++row;
      }
    }
  }
}

}  // namespace
}  // namespace logitd
