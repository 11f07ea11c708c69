// The kernels that take each row on its own.
#pragma once

#include "../../rope.h"
#include "threads.h"

namespace logitd::cuda {
namespace {

void run(const CopyRows& job) {
  const int row = blockIdx.x, column = own_column(job);
  const int target = job.targets ? job.targets[row] : row;
  if (column >= job.width || target < 0) return;
  job.out[target][column] = job.in[job.sources ? job.sources[row] : row][column];
}

// A run's sums are the work of one vector, so they read a copy that is near.
void run(const Normalise& job) {
  __shared__ float copy[Normalise::kWidest];
  __shared__ Spread spreads[Normalise::kMostRuns];
  const int first = blockIdx.y * job.block_runs * job.run;
  const int width = lesser(job.block_runs * job.run, job.width - first), runs = width / job.run;
  for (int i = thread(); i < width; i += Normalise::kThreads) {
    copy[i] = job.in[blockIdx.x][first + i];
  }
  __syncthreads();
  const int vector = thread() / kLanes;
  if (vector < runs) {
    const Spread spread = spread_of(copy + vector * job.run, job.run, job.epsilon, job.centred);
    if (own_lane() == 0) spreads[vector] = spread;
  }
  __syncthreads();
  const int pieces = divide_up(job.run, kLanes);
  for (int piece = vector; piece < runs * pieces; piece += Normalise::kThreads / kLanes) {
    const int run = piece / pieces, i = piece % pieces * kLanes, at = run * job.run + i;
    rescale(copy + at, lesser(kLanes, job.run - i), spreads[run], job.weight + i,
            job.bias ? job.bias + i : nullptr, job.accumulate, job.out[blockIdx.x] + first + at);
  }
}

void run(const Activate& job) {
  const int row = blockIdx.x, column = own_column(job);
  if (column >= job.width) return;
  const Vec x = splat(job.in[row][column / job.run]);
  const Vec times = splat(job.times.data ? job.times[row][column] : 1);
  float& out = job.out[row][column];
  if (job.slope != 0) out = clamped_swiglu_of(x, times, job.slope, job.limit).lane;
  else with_activation(job.activation, [&](auto function) { out = (function(x) * times).lane; });
}

void run(const Scale& job) {
  const int row = blockIdx.x, first = own_column(job) - own_lane();
  if (first >= job.width) return;
  const float factor =
      job.positions ? position_factor(job.positions[row], job.factor, job.period) : job.factor;
  scale(job.in[row] + first, lesser(kLanes, job.width - first), factor, job.accumulate,
        job.out[row] + first);
}

void run(const RopeTable& job) {
  const int row = blockIdx.x, pair = own_column(job);
  if (pair >= job.pairs) return;
  const int position = greater(job.positions[row] - job.lag, 0);
  write_turn(position, job.frequencies[pair], job.amplitude, job.pairs, pair, job.out[row]);
}

}  // namespace
}  // namespace logitd::cuda
