// What is read from rows of logits. A block takes a row, unless a thread takes a column.
#pragma once

#include "../../scalar.h"
#include "threads.h"

namespace logitd::cuda {
namespace {

void run(const FinishLogits& job) {
  constexpr int kThreads = FinishLogits::kThreads;
  float* logits = job.logits[blockIdx.x];
  if (job.cap != 0) {
    each_piece<kThreads>(job.size, [&](int first, int n) { soft_cap(logits + first, n, job.cap); });
  }
  if (!job.totals) return;
  const float most = block_maximum<kThreads>(logits, job.size);
  const double sum = block_exponentials<kThreads>(logits, job.size, most);
  if (thread() == 0) job.totals[blockIdx.x] = most + logarithm(sum);
}

void run(const WriteLogprobs& job) {
  const int row = blockIdx.x, token = own_column(job);
  if (token < job.size) job.out[row][token] = logprob_of(job.logits[row][token], job.totals[row]);
}

// It is greater for a likelier token, and in a tie for the lower id. It is 0 if not finite.
LOGITD_INLINE uint64_t rank_key(float logprob, int token) {
  const uint32_t bits = __float_as_uint(logprob + 0.f);
  const uint32_t ordered = bits >> 31 ? ~bits : bits | 0x80000000;
  return std::isfinite(logprob) ? uint64_t(ordered) << 32 | ~uint32_t(token) : 0;
}

// A bitonic sort of a power of two, the greatest first.
template <int Threads>
LOGITD_INLINE void sort_keys(uint64_t* keys, int count) {
  for (int size = 2; size <= count; size *= 2) {
    for (int step = size / 2; step > 0; step /= 2) {
      for (int pair = thread(); pair < count / 2; pair += Threads) {
        const int low = 2 * pair - (pair & (step - 1));
        const uint64_t first = keys[low], second = keys[low + step];
        if ((first < second) == ((low & size) == 0)) keys[low] = second, keys[low + step] = first;
      }
      __syncthreads();
    }
  }
}

// No token of the top k is below the k-th of the threads' own best, so few are left to sort.
void run(const SelectTop& job) {
  constexpr int kThreads = SelectTop::kThreads;
  __shared__ uint64_t bests[kThreads], least;
  __shared__ int count;
  const size_t row = blockIdx.x;
  const auto logprob = [&](int token) {
    return logprob_of(job.logits[row][token], job.totals[row]);
  };
  uint64_t best = 0;
  for (int i = thread(); i < job.size; i += kThreads) {
    best = Larger()(best, rank_key(logprob(i), i));
  }
  bests[thread()] = best;
  if (thread() == 0) least = 1, count = 0;
  __syncthreads();
  int ahead = 0;
  for (int i = 0; i < kThreads; ++i) ahead += bests[i] > best;
  if (best && ahead == job.k - 1) least = best;
  __syncthreads();

  uint64_t* keys = job.candidates + row * job.capacity;
  for (int i = thread(); best >= least && i < job.size; i += kThreads) {
    const uint64_t key = rank_key(logprob(i), i);
    if (key >= least) keys[atomicAdd(&count, 1)] = key;
  }
  __syncthreads();
  int padded = 1;
  while (padded < count) padded *= 2;
  for (int i = count + thread(); i < padded; i += kThreads) keys[i] = 0;
  __syncthreads();
  sort_keys<kThreads>(keys, padded);
  // There are too few only if the model overflowed.
  for (int i = thread(); i < job.k; i += kThreads) {
    const int token = i < count ? ~uint32_t(keys[i]) : 0;
    job.top_ids[row * job.k + i] = token;
    job.top_logprobs[row * job.k + i] = i < count ? logprob(token) : -kInfinity;
  }
}

void run(const Diverge& job) {
  const int row = blockIdx.x;
  const double nats = sum_runs<Diverge::kThreads>(job.size, [&](int first, int count) {
    return divergence(job.reference.logits[row] + first, job.reference.totals[row],
                      job.logits[row] + first, job.totals[row], count);
  });
  if (thread() == 0) job.nats[row] = float(nats);
}

void run(const Measure& job) {
  constexpr int kThreads = Measure::kThreads;
  const size_t row = blockIdx.x;
  const float* logprobs = job.logprobs[row];
  const int token = job.tokens[row];
  const float own = logprobs[token], most = block_maximum<kThreads>(logprobs, job.size);
  const Powers powers = sum_runs<kThreads>(
      job.size, [&](int first, int count) { return sum_powers(logprobs + first, count, most); });
  int ahead = 0;
  for (int i = thread(); i < job.size; i += kThreads) {
    ahead += i < token ? logprobs[i] >= own : logprobs[i] > own;
  }
  ahead = across_block<kThreads>(ahead, Plus());
  if (thread() == 0) {
    const Moments moments = moments_of(powers, most);
    job.token_logprobs[row] = own, job.ranks[row] = ahead + 1;
    job.entropy[row] = moments.entropy, job.variance[row] = moments.variance;
  }
  for (int i = thread(); i < job.id_count; i += kThreads) {
    job.id_logprobs[row * job.id_count + i] = logprobs[job.ids[i]];
  }

  float* members = job.members[row];
  for (int set = 0, first = 0; set < job.set_count; first = job.set_ends[set++]) {
    const int n = job.set_ends[set] - first;
    for (int i = thread(); i < n; i += kThreads) members[i] = logprobs[job.set_ids[first + i]];
    const float largest = block_maximum<kThreads>(members, n);
    const double total = block_exponentials<kThreads>(members, n, largest);
    if (thread() == 0) job.log_masses[row * job.set_count + set] = log_mass_of(largest, total);
  }
}

}  // namespace
}  // namespace logitd::cuda
