// Routes rows to experts and adds up their results. The host never learns who chose which.
#pragma once

#include "../../gates.h"
#include "threads.h"

namespace logitd::cuda {
namespace {

void run(const Route& job) {
  const float* scores = job.scores[blockIdx.x];
  Choice* choices = job.choices + size_t(blockIdx.x) * job.per_row;
  // Any that are left so belong to a model that overflowed, which must then show.
  for (int i = thread(); i < job.per_row; i += Route::kThreads) {
    choices[i] = {0, __builtin_nanf(""), 0};
  }
  __syncthreads();
  for (int expert = thread(); expert < job.experts; expert += Route::kThreads) {
    const float own = scores[expert];
    int ahead = 0;
    for (int i = 0; i < job.experts; ++i) {
      ahead += std::isfinite(scores[i]) && (i < expert ? scores[i] >= own : scores[i] > own);
    }
    if (std::isfinite(own) && ahead < job.per_row) choices[ahead] = {expert, own, 0};
  }
  __syncthreads();
  const float highest = choices[0].weight;
  double total = block_exponentials<Route::kThreads>(scores, job.experts, highest);
  if (thread() > 0) return;
  if (job.renormalise) {
    total = 0;
    for (int i = 0; i < job.per_row; ++i) total += exponential(choices[i].weight - highest);
  }
  for (int i = 0; i < job.per_row; ++i) {
    Choice& choice = choices[i];
    choice.weight = expert_weight(choice.weight, highest, total, job.scales[choice.expert]);
  }
}

// The order of an expert's rows is left to chance, as no row's result depends on it.
void run(const GroupChoices& job) {
  constexpr int kThreads = GroupChoices::kThreads, kMost = GroupChoices::kMostExperts;
  __shared__ int counts[kMost], first_rows[kMost], first_tiles[kMost];
  for (int expert = thread(); expert < job.experts; expert += kThreads) counts[expert] = 0;
  for (int i = thread(); i < job.tile_count; i += kThreads) job.tiles[i] = {};
  __syncthreads();
  for (int i = thread(); i < job.count; i += kThreads) {
    job.choices[i].place = atomicAdd(&counts[job.choices[i].expert], 1);
  }
  __syncthreads();
  for (int expert = 0, rows = 0, tiles = 0; thread() == 0 && expert < job.experts; ++expert) {
    first_rows[expert] = rows, first_tiles[expert] = tiles;
    if (counts[expert]) rows += counts[expert], tiles += divide_up(counts[expert], job.tile_rows);
  }
  __syncthreads();
  for (int i = thread(); i < job.count; i += kThreads) {
    const int expert = job.choices[i].expert, own = job.choices[i].place;
    const int place = job.choices[i].place = first_rows[expert] + own;
    job.sources[place] = i / job.per_row;
    if (own % job.tile_rows) continue;
    job.tiles[first_tiles[expert] + own / job.tile_rows] = {
        expert, place, lesser(job.tile_rows, counts[expert] - own)};
  }
}

void run(const AddExperts& job) {
  const int first = own_column(job) - own_lane();
  for (int i = 0; i < job.per_row && first < job.width; ++i) {
    const Choice choice = job.choices[size_t(blockIdx.x) * job.per_row + i];
    scale(job.grouped[choice.place] + first, lesser(kLanes, job.width - first), choice.weight,
          job.accumulate || i > 0, job.out[blockIdx.x] + first);
  }
}

}  // namespace
}  // namespace logitd::cuda
