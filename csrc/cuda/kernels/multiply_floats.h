// Products in float32. A thread runs whole chains, and their sums are added in order.
#pragma once

#include "tiles.h"

namespace logitd::cuda {
namespace {

// Eight consecutive weights, as they are stored.
template <WeightFormat Format>
class Eight {
 public:
  Eight() = default;
  LOGITD_INLINE Eight(const std::byte* row, int first) {
    LOGITD_UNROLL
    for (int i = 0; i < kSize / 2; ++i) words_[i] = four_at<uint32_t>(row + first * kSize + 16 * i);
  }

  LOGITD_INLINE float operator[](int i) const {
    if constexpr (kSize == 4) {
      return __uint_as_float(words_[i / 4].at[i % 4]);
    } else {
      const uint32_t pair = words_[0].at[i / 2];
      if (Format == WeightFormat::Float16) return half_to_float(uint16_t(pair >> i % 2 * 16));
      return __uint_as_float(i % 2 ? pair & 0xffff0000 : pair << 16);
    }
  }

 private:
  static constexpr int kSize = Format == WeightFormat::Float32 ? 4 : 2;

  Four<uint32_t> words_[kSize / 2];
};

using EightInputs = Eight<WeightFormat::Float32>;

template <WeightFormat Format>
struct FormatTag {
  static constexpr WeightFormat kValue = Format;
};

template <class Body>
LOGITD_INLINE void with_format(const Task& task, Body body) {
  const WeightFormat format = task.matrix.weights.layout.format;
  if (format == WeightFormat::BFloat16) body(FormatTag<WeightFormat::BFloat16>());
  else if (format == WeightFormat::Float16) body(FormatTag<WeightFormat::Float16>());
  else body(FormatTag<WeightFormat::Float32>());
}

// What an output becomes with one more chain.
LOGITD_INLINE float after_chain(const Product& job, const Task& task, int chain, int output,
                                float sum, float before) {
  if (chain == 0 && task.matrix.bias) sum = sum + task.matrix.bias[output];
  return chain > 0 || job.accumulate ? sum + before : sum;
}

// One output's chain, for so many rows.
template <WeightFormat Format, int Height>
LOGITD_INLINE void run_chain(const Product& job, const Task& task, int output, int chain,
                             float (&sums)[MultiplyFewFloats::kRows]) {
  const std::byte* row = task.matrix.weights.row(output);
  const int length = job.in.layout.padded_chain;
  // Memory is the limit, so several loads must be under way at once.
  LOGITD_UNROLL_BY(8 / Height)
  for (int k = chain * length; k < (chain + 1) * length; k += 8) {
    const Eight<Format> weights(row, k);
    LOGITD_UNROLL
    for (int r = 0; r < Height; ++r) {
      const EightInputs inputs(job.in.row(task.row(r)), k);
      LOGITD_UNROLL
      for (int i = 0; i < 8; ++i) sums[r] = fmaf(inputs[i], weights[i], sums[r]);
    }
  }
}

// Each weight is used about once. A thread runs one chain of one output, and then adds up one row.
void run(const MultiplyFewFloats& job) {
  constexpr int kRows = MultiplyFewFloats::kRows, kOutputs = MultiplyFewFloats::kOutputs;
  constexpr int kChains = MultiplyFewFloats::kThreads / kOutputs;
  __shared__ float of_chains[kChains][kRows][kOutputs];
  const Task task(job);
  if (task.rows == 0) return;
  const int column = thread() % kOutputs, own = thread() / kOutputs, output = task.output(column);
  const bool adds = own < task.rows && column < task.outputs;
  float* out = job.out[task.row(own)] + output;
  float total = adds && job.accumulate ? *out : 0;
  for (int first = 0, chains = job.in.layout.parts; first < chains; first += kChains) {
    float sums[kRows] = {};
    if (first + own < chains) {
      with_format(task, [&](auto format) {
        constexpr WeightFormat kFormat = decltype(format)::kValue;
        if (task.rows == 1) run_chain<kFormat, 1>(job, task, output, first + own, sums);
        else run_chain<kFormat, kRows>(job, task, output, first + own, sums);
      });
    }
    LOGITD_UNROLL
    for (int r = 0; r < kRows; ++r) of_chains[own][r][column] = sums[r];
    __syncthreads();
    for (int i = 0; adds && i < lesser(kChains, chains - first); ++i) {
      total = after_chain(job, task, first + i, output, of_chains[i][own][column], total);
    }
    __syncthreads();
  }
  if (adds) *out = total;
}

// One step of depth of a block's operands, widened.
struct FloatStep {
  Four<float> weights[kFloatStep][MultiplyFloats::kOutputs / 4];
  Four<float> inputs[kFloatStep][MultiplyFloats::kRows / 4];
};

// A thread has two runs of four rows by two of four outputs, each half a tile from the other.
template <WeightFormat Format>
LOGITD_INLINE void multiply_tile(const Product& job, const Task& task, FloatStep (&steps)[2]) {
  constexpr int kRows = MultiplyFloats::kRows, kAcross = MultiplyFloats::kOutputs / 8;
  static_assert(MultiplyFloats::kThreads == MultiplyFloats::kOutputs && kFloatStep == 16);
  const int across = thread() % kAcross, down = thread() / kAcross;
  // It also loads a step of one output's weights, and half of one of a row's inputs.
  const int own_row = thread() % kRows, own_half = thread() / kRows * 8;
  const std::byte* weights = task.matrix.weights.row(task.output(thread()));
  const std::byte* inputs = job.in.row(task.row(own_row));
  Eight<Format> first(weights, 0), second(weights, 8);
  EightInputs next_inputs(inputs, own_half);

  const Layout& layout = job.in.layout;
  for (int chain = 0, k = 0; chain < layout.parts; ++chain) {
    Four<float> sums[2][2][4] = {};
    while (k < (chain + 1) * layout.padded_chain) {
      FloatStep& step = steps[k / kFloatStep % 2];
      LOGITD_UNROLL
      for (int i = 0; i < 8; ++i) {
        step.weights[i][thread() / 4].at[thread() % 4] = first[i];
        step.weights[8 + i][thread() / 4].at[thread() % 4] = second[i];
        step.inputs[own_half + i][own_row / 4].at[own_row % 4] = next_inputs[i];
      }
      __syncthreads();
      if ((k += kFloatStep) < layout.width) {
        first = {weights, k}, second = {weights, k + 8}, next_inputs = {inputs, k + own_half};
      }
      LOGITD_UNROLL
      for (int i = 0; i < kFloatStep; ++i) {
        LOGITD_UNROLL
        for (int part = 0; part < 4; ++part) {
          add_outer(sums[part / 2][part % 2], step.inputs[i][part / 2 * kRows / 8 + down],
                    step.weights[i][part % 2 * kAcross + across]);
        }
      }
    }
    LOGITD_UNROLL
    for (int i = 0; i < 16; ++i) {
      const int row = i / 8 * kRows / 2 + 4 * down + i % 4;
      const int column = 4 * (i / 4 % 2 * kAcross + across), output = task.first_output + column;
      if (row >= task.rows || column >= task.outputs) continue;
      auto& out = *reinterpret_cast<Four<float>*>(job.out[task.first + row] + output);
      Four<float> own = chain > 0 || job.accumulate ? out : Four<float>{};
      LOGITD_UNROLL
      for (int j = 0; j < 4; ++j) {
        const float sum = sums[i / 8][i / 4 % 2][i % 4].at[j];
        own.at[j] = after_chain(job, task, chain, output + j, sum, own.at[j]);
      }
      out = own;
    }
  }
}

void run(const MultiplyFloats& job) {
  __shared__ FloatStep steps[2];
  const Task task(job);
  if (task.rows == 0) return;
  with_format(task,
              [&](auto format) { multiply_tile<decltype(format)::kValue>(job, task, steps); });
}

}  // namespace
}  // namespace logitd::cuda
