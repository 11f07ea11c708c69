// What the threads of a warp or a block do together.
#pragma once

#include "../../kernels/rows.h"
#include "../jobs.h"

namespace logitd::cuda {
namespace {

constexpr uint32_t kWholeWarp = ~0u;

// What one instruction loads.
template <class T>
struct alignas(16) Four {
  T at[4];
};

template <class T>
LOGITD_INLINE const Four<T>& four_at(const void* from) {
  return *static_cast<const Four<T>*>(from);
}

inline int thread() { return threadIdx.x; }
inline int lane() { return threadIdx.x % kWarp; }
inline int warp() { return threadIdx.x / kWarp; }

// In a grid that has a thread for each column.
template <class Job>
LOGITD_INLINE int own_column(const Job&) {
  return blockIdx.y * Job::kThreads + thread();
}

// Calls body(first, count) for pieces of [0, n), each on the threads of one vector.
template <int Threads, class Body>
LOGITD_INLINE void each_piece(int n, Body body) {
  for (int first = thread() - own_lane(); first < n; first += Threads) {
    body(first, lesser(kLanes, n - first));
  }
}

struct Plus {
  template <class T>
  LOGITD_INLINE T operator()(T a, T b) const { return a + b; }
};
struct Larger {
  template <class T>
  LOGITD_INLINE T operator()(T a, T b) const { return b > a ? b : a; }
};

// Over each `Width` neighbours, as a tree that pairs the nearest first.
template <int Width = kWarp, class T, class Combine>
LOGITD_INLINE T across_lanes(T x, Combine combine) {
  LOGITD_UNROLL
  for (int step = 1; step < Width; step *= 2) x = combine(x, __shfl_xor_sync(kWholeWarp, x, step));
  return x;
}

// Only for what has no order.
template <int Threads, class T, class Combine>
LOGITD_INLINE T across_block(T x, Combine combine) {
  __shared__ T of_warps[Threads / kWarp];
  x = across_lanes(x, combine);
  if (lane() == 0) of_warps[warp()] = x;
  __syncthreads();
  x = of_warps[0];
  for (int i = 1; i < Threads / kWarp; ++i) x = combine(x, of_warps[i]);
  __syncthreads();
  return x;
}

template <int Threads>
LOGITD_INLINE float block_maximum(const float* x, int n) {
  float most = -kInfinity;
  for (int i = thread(); i < n; i += Threads) most = Larger()(most, x[i]);
  return across_block<Threads>(most, Larger());
}

LOGITD_INLINE void operator+=(Powers& sums, Powers run) {
  sums.total += run.total, sums.gaps += run.gaps, sums.squares += run.squares;
}

// A long sum of rows.h. Each vector calls sum(first, count) on one run, and the first thread adds
// those in order. Only that thread gets the result.
template <int Threads, class SumOf>
LOGITD_INLINE auto sum_runs(int n, SumOf sum) {
  using Total = decltype(sum(0, 0));
  constexpr int kVectors = Threads / kLanes;
  __shared__ Total of_runs[kVectors];
  Total total{};
  for (int done = 0; done < n; done += kVectors * kSumRun) {
    const int first = done + thread() / kLanes * kSumRun;
    if (first < n) {
      const Total own = sum(first, lesser(kSumRun, n - first));
      if (own_lane() == 0) of_runs[thread() / kLanes] = own;
    }
    __syncthreads();
    const int runs = thread() == 0 ? lesser(kVectors, divide_up(n - done, kSumRun)) : 0;
    for (int run = 0; run < runs; ++run) total += of_runs[run];
    __syncthreads();
  }
  return total;
}

template <int Threads>
LOGITD_INLINE double block_exponentials(const float* x, int n, float shift) {
  return sum_runs<Threads>(
      n, [=](int first, int count) { return exponentials(x + first, count, shift, 1, nullptr); });
}

}  // namespace
}  // namespace logitd::cuda
