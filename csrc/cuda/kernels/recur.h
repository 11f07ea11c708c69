// The recurrent layers. A thread takes one column through a run of rows, token by token.
#pragma once

#include "../../gates.h"
#include "threads.h"

namespace logitd::cuda {
namespace {

void run(const Convolve& job) {
  constexpr int kMost = Convolve::kMostPast;
  const int column = own_column(job);
  if (column >= job.width) return;
  // Both have the latest first.
  float weights[kMost + 1], history[kMost + 1] = {};
  LOGITD_UNROLL
  for (int back = 0; back <= kMost; ++back) {
    weights[back] = back <= job.past ? job.weights[(job.past - back) * job.width + column] : 0;
  }
  const int first = job.earlier ? blockIdx.x : job.starts[blockIdx.x];
  const int end = job.earlier ? first + 1 : job.starts[blockIdx.x + 1];
  for (int row = first; row < end; ++row) {
    const Carry carry = job.earlier ? Carry{Carry::kZeros, -1} : job.carries[row];
    LOGITD_UNROLL
    for (int back = kMost; back > 0; --back) {
      if (back > job.past) continue;
      const int slot = job.earlier ? job.earlier[row * kMost + back - 1] : -1;
      const int kept = (back - 1) * job.width + column;
      if (slot >= 0) history[back] = job.stored[slot][column];
      else if (carry.from >= 0) history[back] = job.states[carry.from][kept];
      else history[back] = carry.from == Carry::kRowBefore ? history[back - 1] : 0;
    }
    history[0] = job.in[row][column];
    float sum = job.bias ? job.bias[column] : 0;
    LOGITD_UNROLL
    for (int back = kMost; back >= 0; --back) {
      if (back <= job.past) sum = fmaf(weights[back], history[back], sum);
      if (back < job.past && carry.to >= 0) {
        job.states[carry.to][back * job.width + column] = history[back];
      }
    }
    job.out[row][column] = sum;
  }
}

void run(const FindGates& job) {
  const int row = blockIdx.x, head = own_column(job);
  if (head >= job.heads) return;
  const Gate gate = gate_of(job.steps[row][head], job.step_biases[head], job.log_rates[head]);
  job.out[row][head] = gate.decay;
  job.out[row][job.heads + head] =
      job.betas.data ? sigmoid(splat(job.betas[row][head])).lane * job.most_beta : gate.step;
}

// The steps of `delta_step`, in csrc/kernels/recur.h.
void run(const Recur& job) {
  __shared__ float state[Recur::kLargestKey][kWarp];
  __shared__ float query[Recur::kLargestKey], key[Recur::kLargestKey];
  const int head = blockIdx.z, size = job.key_size, own = lane();
  const bool exists = own_column(job) < job.value_size;
  const int column = lesser(own_column(job), job.value_size - 1);
  const size_t stored = size_t(head) * size * job.value_size + column;
  for (int row = job.starts[blockIdx.x]; row < job.starts[blockIdx.x + 1]; ++row) {
    const Carry carry = job.carries[row];
    if (carry.from != Carry::kRowBefore) {
      const bool is_kept = exists && carry.from >= 0;
      LOGITD_UNROLL_BY(16)
      for (int k = 0; k < size; ++k) {
        state[k][own] = is_kept ? job.states[carry.from][stored + k * job.value_size] : 0;
      }
    }
    for (int k = own, first = head / job.group * size; k < size; k += kWarp) {
      query[k] = job.queries[row][first + k], key[k] = job.keys[row][first + k];
    }
    const float decay = job.gates[row][head], beta = job.gates[row][job.heads + head];
    const float value = exists ? job.values[row][head * job.value_size + column] : 0;
    __syncthreads();
    float recalled = 0, out = 0;
    LOGITD_UNROLL_BY(16)
    for (int k = 0; k < (job.recalls ? size : 0); ++k) {
      recalled = fmaf(key[k], state[k][own], recalled);
    }
    const float error = (value - recalled * decay) * beta;
    LOGITD_UNROLL_BY(16)
    for (int k = 0; k < size; ++k) {
      state[k][own] = fmaf(key[k], error, state[k][own] * decay);
      out = fmaf(query[k], state[k][own], out);
    }
    __syncthreads();
    if (!exists) continue;
    job.out[row][head * job.value_size + column] = job.skips ? value * job.skips[head] + out : out;
    for (int k = 0; k < (carry.to >= 0 ? size : 0); ++k) {
      job.states[carry.to][stored + k * job.value_size] = state[k][own];
    }
  }
}

}  // namespace
}  // namespace logitd::cuda
