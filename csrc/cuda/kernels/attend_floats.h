// The three passes of attention on a cache of floats. See csrc/kernels/attend.h.
#pragma once

#include "heads.h"

namespace logitd::cuda {
namespace {

// In a tile of 64 by 64, a thread has four queries by four of the other side. The spare column
// spreads a transposing store over the banks.
constexpr int kFours = 16;
using TileRow = Four<float>[kFours + 1];
static_assert(kTaskQueries == 4 * kFours && kRun == 4 * kFours);

LOGITD_INLINE float& cell(TileRow& row, int index) { return row[index / 4].at[index % 4]; }

LOGITD_INLINE bool any_in(const Query* four, const Span& span) {
  return four[0].is_in(span) || four[1].is_in(span) || four[2].is_in(span) || four[3].is_in(span);
}

void run(const ScoreKeys& job) {
  constexpr int kWarps = ScoreKeys::kThreads / kWarp;
  __shared__ Query queries[kTaskQueries];
  __shared__ TileRow query_tile[kWarp], key_tile[kWarp];
  const int key_head = blockIdx.y, across = thread() % kFours, down = thread() / kFours;
  if (thread() < kTaskQueries) queries[thread()] = query_of_bundle(job, key_head, thread());
  __syncthreads();
  each_run(job, blockIdx.z * kRun, (blockIdx.z + 1) * kRun, [&](const Span& span, int first) {
    const bool is_needed = any_in(queries + 4 * down, span);
    Four<float> scores[4] = {};
    for (int done = 0; done < job.size; done += kWarp) {
      const int d = lesser(done + lane(), job.size - 1);
      LOGITD_UNROLL
      for (int i = 0; i < kRun; i += kWarps) {
        const int own = i + warp();
        cell(query_tile[lane()], own) = job.queries.floats(queries[own].record)[d];
        cell(key_tile[lane()], own) =
            job.keys.floats(record_at(job, span, key_head, first + own))[d];
      }
      __syncthreads();
      LOGITD_UNROLL_BY(8)
      for (int i = 0; i < (is_needed ? lesser(kWarp, job.size - done) : 0); ++i) {
        add_outer(scores, query_tile[i][down], key_tile[i][across]);
      }
      __syncthreads();
    }
    LOGITD_UNROLL
    for (int q = 0; q < 4; ++q) {
      const Query& query = queries[4 * down + q];
      if (query.is_in(span)) reinterpret_cast<Four<float>*>(query.work + first)[across] = scores[q];
    }
  });
}

void run(const WeighScores& job) {
  constexpr int kThreads = WeighScores::kThreads;
  const Query query = own_query(job);
  float* scores = query.work + query.begin;
  const int n = query.end - query.begin;
  if (job.soft_cap != 0) {
    each_piece<kThreads>(n, [&](int first, int count) {
      Softmax::cap(scores + first, count, job.scale, job.soft_cap);
    });
  }
  const float* sink = job.sinks ? job.sinks + query.head : nullptr;
  const Softmax steps(block_maximum<kThreads>(scores, n), job.scale, job.soft_cap, sink);
  const double weights = sum_runs<kThreads>(
      n, [&](int first, int count) { return steps.weigh(scores + first, count); });
  if (thread() == 0) query.work[job.work.stride - 1] = steps.total(weights);
}

void run(const MixValues& job) {
  constexpr int kAtOnce = MixValues::kThreads / kRun;
  __shared__ Query queries[kTaskQueries];
  __shared__ TileRow weights[kRun], values[kRun];
  const int key_head = blockIdx.y, first_dimension = blockIdx.z * MixValues::kDimensions;
  const int across = thread() % kFours, down = thread() / kFours;
  if (thread() < kTaskQueries) queries[thread()] = query_of_bundle(job, key_head, thread());
  __syncthreads();
  Four<float> sums[4] = {};
  each_run(job, 0, 1 << 30, [&](const Span& span, int first) {
    const int column = thread() % kRun, d = lesser(first_dimension + column, job.size - 1);
    LOGITD_UNROLL
    for (int i = 0; i < kRun; i += kAtOnce) {
      const int own = i + thread() / kRun;
      cell(values[own], column) = job.values.floats(record_at(job, span, key_head, first + own))[d];
      if (queries[own].is_in(span)) cell(weights[column], own) = queries[own].work[first + column];
    }
    __syncthreads();
    // Masked positions are skipped: multiplying one by zero would let a later NaN through.
    int skipped[4], seen[4];
    LOGITD_UNROLL
    for (int q = 0; q < 4; ++q) {
      const Query& query = queries[4 * down + q];
      skipped[q] = query.begin - first, seen[q] = query.is_in(span) ? query.end - query.begin : 0;
    }
    const int count = any_in(queries + 4 * down, span) ? lesser(kRun, span.end - first) : 0;
    LOGITD_UNROLL_BY(8)
    for (int i = 0; i < count; ++i) {
      const Four<float> weight = weights[i][down], value = values[i][across];
      LOGITD_UNROLL
      for (int at = 0; at < 16; ++at) {
        float& sum = sums[at / 4].at[at % 4];
        if (uint32_t(i - skipped[at / 4]) < uint32_t(seen[at / 4])) {
          sum = fmaf(weight.at[at / 4], value.at[at % 4], sum);
        }
      }
    }
    __syncthreads();
  });
  LOGITD_UNROLL
  for (int at = 0; at < 16; ++at) {
    const Query& query = queries[4 * down + at / 4];
    const int d = first_dimension + 4 * across + at % 4;
    if (query.place < 0 || d >= job.size) continue;
    query.out[d] = sums[at / 4].at[at % 4] / query.work[job.work.stride - 1];
  }
}

}  // namespace
}  // namespace logitd::cuda
