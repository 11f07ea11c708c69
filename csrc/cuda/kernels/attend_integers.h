// Attention on a cache of 16-bit integers, on tensor cores. See csrc/integer/softmax.h.
#pragma once

#include "heads.h"

namespace logitd::cuda {
namespace {

// What a block keeps of one run. A thread has the scores of two neighbours in every eight
// positions, so the values lie by dimension, with their positions in that order.
struct CachedRun {
  size_t records[kRun];
  float key_scales[kRun], value_scales[kRun];
  Four<uint32_t> values[2][AttendIntegers::kDimensions][4];
};

// A thread takes 16 dimensions of one plane, at the four positions that make one word.
LOGITD_INLINE void transpose_values(const Records& values, int first_dimension, int dimensions,
                                    CachedRun& run) {
  for (int task = thread(); task < 2 * dimensions; task += AttendIntegers::kThreads) {
    const int part = task / 4 % 4, word = task % 4, piece = task / 16 * 16;
    const int plane = piece / dimensions, first = piece % dimensions;
    Four<uint32_t> rows[4];
    LOGITD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const std::byte* codes = values.codes(run.records[16 * word + i / 2 * 8 + 2 * part + i % 2]);
      rows[i] = four_at<uint32_t>(codes + plane * values.width + first_dimension + first);
    }
    LOGITD_UNROLL
    for (int d = 0; d < 16; ++d) {
      uint32_t column = 0;
      LOGITD_UNROLL
      for (int i = 0; i < 4; ++i) column |= (rows[i].at[d / 4] >> d % 4 * 8 & 255) << 8 * i;
      run.values[plane][first + d][part].at[word] = column;
    }
  }
}

// A warp's 16 queries over one stretch. A thread has a part of two of them.
class WarpQueries {
 public:
  // `all` are the block's.
  LOGITD_INLINE WarpQueries(const Attending& job, const Query* all)
      : job_(job), first_(all + 16 * warp() + lane_group()) {}

  // The answer is the same for the whole warp.
  LOGITD_INLINE bool are_in(const Span& span) const {
    const int first = (span.first - job_.bundles[blockIdx.x].first) * job_.group();
    return first < 16 * (warp() + 1) && 16 * warp() < first + span.rows * job_.group();
  }

  LOGITD_INLINE void weigh(const Span& span, int first, const CachedRun& run) {
    uint32_t products[kRun / 8][4] = {};
    for (int k = 0, width = job_.keys.width; k < width; k += kCodeStep) {
      const auto upper = own_codes<2>(job_.queries.codes(own(0).record) + k, width);
      const auto lower = own_codes<2>(job_.queries.codes(own(1).record) + k, width);
      LOGITD_UNROLL
      for (int j = 0; j < kRun / 8; ++j) {
        Sums<2> sums;
        sums.add(upper, lower,
                 own_codes<2>(job_.keys.codes(run.records[8 * j + lane_group()]) + k, width));
        LOGITD_UNROLL
        for (int i = 0; i < 4; ++i) products[j][i] += sums[i];
      }
    }
    LOGITD_UNROLL
    for (int q = 0; q < 2; ++q) {
      const Query& query = own(q);
      const Vec begin = splat(float(query.begin)), end = splat(query.is_in(span) ? query.end : 0);
      const Vec scale = splat(job_.queries.scales[query.record]);
      Vec scores[kOwn];
      LOGITD_UNROLL
      for (int i = 0; i < kOwn; ++i) {
        const float product = float(int32_t(products[i / 2][2 * q + i % 2]));
        Vec score = splat(product) * splat(run.key_scales[position(i)]) * scale;
        if (job_.soft_cap != 0) score = capped(score, job_.soft_cap);
        scores[i] = masked(score, splat(float(first + position(i))), begin, end);
      }
      round_shares(q, scores, run);
    }
  }

  LOGITD_INLINE void mix(int dimensions, const CachedRun& run) {
    LOGITD_UNROLL
    for (int j = 0; j < AttendIntegers::kDimensions / 8; ++j) {
      if (8 * j >= dimensions) continue;
      const auto* line = reinterpret_cast<const std::byte*>(run.values[0][8 * j + lane_group()]);
      Sums<2> sums;
      sums.add(codes_[0], codes_[1], own_codes<2>(line, sizeof run.values[0]));
      LOGITD_UNROLL
      for (int i = 0; i < 4; ++i) {
        out_[j][i] = shares_[i / 2].add(splat(sums.as_float(i)), out_[j][i], kept_[i / 2]);
      }
    }
  }

  LOGITD_INLINE void write(int stretch, int first_dimension) const {
    LOGITD_UNROLL
    for (int q = 0; q < 2; ++q) {
      if (own(q).place < 0) continue;
      float* to = own(q).work + stretch * (2 + job_.size);
      if (first_dimension == 0 && quarter() == 0) to[0] = highest_[q].lane, to[1] = total_[q].lane;
      LOGITD_UNROLL
      for (int i = 0; i < AttendIntegers::kDimensions / 4; ++i) {
        const int d = first_dimension + position(i);
        if (d < job_.size) to[2 + d] = out_[i / 2][2 * q + i % 2].lane;
      }
    }
  }

 private:
  static constexpr int kOwn = kRun / 4;

  LOGITD_INLINE const Query& own(int q) const { return first_[8 * q]; }

  // Of this thread's score or dimension number `i`.
  static int position(int i) { return i / 2 * 8 + 2 * quarter() + i % 2; }

  // The tree of `sum_lanes`, whose lanes lie two in each thread of a group.
  static Vec sum_of(const Vec (&lanes)[2]) {
    static_assert(kSumLanes == 8);
    return splat(across_lanes<4>((lanes[0] + lanes[1]).lane, Plus()));
  }

  LOGITD_INLINE void round_shares(int q, Vec (&scores)[kOwn], const CachedRun& run) {
    Vec top = highest_[q];
    LOGITD_UNROLL
    for (int i = 0; i < kOwn; ++i) top = larger(scores[i], top);
    top = splat(across_lanes<4>(top.lane, Larger()));
    kept_[q] = power_of_two_negative(highest_[q] - top), highest_[q] = top;

    Vec weights[2] = {}, shares[2] = {};
    LOGITD_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const Vec weight = power_of_two_negative(scores[i] - top);
      scores[i] = weight * splat(run.value_scales[position(i)]);
      weights[i % 2] = weights[i % 2] + weight, shares[i % 2] = shares[i % 2] + scores[i];
    }
    total_[q] = fma(total_[q], kept_[q], sum_of(weights));
    shares_[q] = Shares(sum_of(shares));
    codes_[q] = {};
    LOGITD_UNROLL
    for (int i = 0; i < kOwn; ++i) {
      const uint32_t code = __float_as_uint(shares_[q].round(scores[i]).lane);
      codes_[q].planes[0].at[i / 4] |= (code >> 8 & 255) << i % 4 * 8;
      codes_[q].planes[1].at[i / 4] |= (code & 255) << i % 4 * 8;
    }
  }

  const Attending& job_;
  const Query* const first_;
  Vec highest_[2] = {splat(kLowest), splat(kLowest)}, total_[2] = {};
  Vec out_[AttendIntegers::kDimensions / 8][4] = {};
  // Of the current run.
  Vec kept_[2];
  Shares shares_[2];
  Codes<2> codes_[2];
};

void run(const AttendIntegers& job) {
  static_assert(AttendIntegers::kThreads / kWarp * 16 == kTaskQueries && kRun == kCodeStep);
  __shared__ CachedRun run;
  __shared__ Query all[kTaskQueries];
  const int stretch = blockIdx.z, key_head = blockIdx.y % job.key_heads;
  const int first_dimension = blockIdx.y / job.key_heads * AttendIntegers::kDimensions;
  const int dimensions = lesser(AttendIntegers::kDimensions, job.values.width - first_dimension);
  // The first run's barrier comes before any use of them.
  if (thread() < kTaskQueries) all[thread()] = query_of_bundle(job, key_head, thread());
  WarpQueries queries(job, all);
  bool is_seen = false;
  each_run(job, stretch * kStretch, (stretch + 1) * kStretch, [&](const Span& span, int first) {
    if (thread() < kRun) {
      const size_t record = run.records[thread()] =
          record_at(job, span, key_head, first + thread());
      run.key_scales[thread()] = job.keys.scales[record];
      run.value_scales[thread()] = job.values.scales[record];
    }
    __syncthreads();
    transpose_values(job.values, first_dimension, dimensions, run);
    if (queries.are_in(span)) queries.weigh(span, first, run);
    __syncthreads();
    if (queries.are_in(span)) queries.mix(dimensions, run);
    is_seen = true;
  });
  if (is_seen) queries.write(stretch, first_dimension);
}

void run(const MergeStretches& job) {
  const Query query = own_query(job);
  const Vec sink = splat(job.sinks ? job.sinks[query.head] : 0);
  for (int d = thread(); d < job.size; d += MergeStretches::kThreads) {
    Vec highest = splat(kLowest), total = splat(0), out = splat(0);
    for (int stretch = query.begin / kStretch; stretch * kStretch < query.end; ++stretch) {
      const float* later = query.work + stretch * (2 + job.size);
      const Merge merge(highest, splat(later[0]));
      highest = merge.highest;
      total = merge(total, splat(later[1])), out = merge(out, splat(later[2 + d]));
    }
    query.out[d] = finished(out, final_factor(highest, total, job.sinks ? &sink : nullptr)).lane;
  }
}

}  // namespace
}  // namespace logitd::cuda
