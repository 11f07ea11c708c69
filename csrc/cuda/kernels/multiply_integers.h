// Products in int8 and int16, on tensor cores. Weights take the side that has 16 rows.
#pragma once

#include "tiles.h"

namespace logitd::cuda {
namespace {

constexpr int kBlockSteps = kIntegerBlock / kCodeStep;

LOGITD_INLINE float before_blocks(const Product& job, const Task& task, int row, int output) {
  const float bias = task.matrix.bias ? task.matrix.bias[output] : 0;
  return job.accumulate ? bias + job.out[row][output] : bias;
}

LOGITD_INLINE float after_block(float sum, float inputs_scale, float weights_scale, float before) {
  return fmaf(sum * inputs_scale, weights_scale, before);
}

// One block of depth, straight from memory.
template <int Planes>
LOGITD_INLINE void sum_block(const Product& job, const Task& task, int block, float (&found)[4]) {
  const Operand& weights = task.matrix.weights;
  const int width = job.in.layout.width;
  Codes<Planes> upper[kBlockSteps] = {}, lower[kBlockSteps] = {}, inputs[kBlockSteps] = {};
  LOGITD_UNROLL
  for (int i = 0; i < kBlockSteps; ++i) {
    const int k = block * kIntegerBlock + i * kCodeStep;
    if (k >= width) continue;
    upper[i] = own_codes<Planes>(weights.row(task.output(lane_group())) + k, width);
    lower[i] = own_codes<Planes>(weights.row(task.output(lane_group() + 8)) + k, width);
    inputs[i] = own_codes<Planes>(job.in.row(task.row(lane_group())) + k, width);
  }
  Sums<Planes> sums;
  LOGITD_UNROLL
  for (int i = 0; i < kBlockSteps; ++i) {
    if (block * kIntegerBlock + i * kCodeStep < width) sums.add(upper[i], lower[i], inputs[i]);
  }
  LOGITD_UNROLL
  for (int i = 0; i < 4; ++i) found[i] = sums.as_float(i);
}

// Each weight is used about once. A warp sums one block, and then a thread adds up one output.
void run(const MultiplyFewIntegers& job) {
  constexpr int kWarps = MultiplyFewIntegers::kThreads / kWarp;
  constexpr int kRows = MultiplyFewIntegers::kRows, kOutputs = MultiplyFewIntegers::kOutputs;
  __shared__ float of_blocks[kWarps][kRows][kOutputs];
  const Task task(job);
  if (task.rows == 0) return;
  const int column = thread() % kOutputs, own = thread() / kOutputs;
  const int row = task.row(own), output = task.output(column);
  const bool adds = own < task.rows && column < task.outputs;
  float total = adds ? before_blocks(job, task, row, output) : 0;
  for (int first = 0, blocks = job.in.layout.parts; first < blocks; first += kWarps) {
    if (first + warp() < blocks) {
      float sums[4];
      if (job.in.layout.products == Dtype::Int8) sum_block<1>(job, task, first + warp(), sums);
      else sum_block<2>(job, task, first + warp(), sums);
      LOGITD_UNROLL
      for (int i = 0; i < 4; ++i) {
        of_blocks[warp()][2 * quarter() + i % 2][lane_group() + i / 2 * 8] = sums[i];
      }
    }
    __syncthreads();
    LOGITD_UNROLL
    for (int i = 0; i < kWarps; ++i) {
      if (!adds || first + i >= blocks) continue;
      total = after_block(of_blocks[i][own][column], job.in.scales_of(row)[first + i],
                          task.matrix.weights.scales_of(output)[first + i], total);
    }
    __syncthreads();
  }
  if (adds) job.out[row][output] = total;
}

// Steps of depth pass through shared memory, while the copies of the next ones are under way.
template <class Job, int Planes>
class IntegerTile {
 public:
  // The rows of weights and then those of inputs, each with its planes apart.
  struct Step {
    Four<uint32_t> quarters[Planes][Job::kOutputs + Job::kRows][4];
  };
  static constexpr int kStages = (48 << 10) / sizeof(Step);

  LOGITD_INLINE IntegerTile(const Job& job, const Task& task) : job_(job), task_(task) {}

  LOGITD_INLINE void multiply(Step (&stages)[kStages]) {
    const int steps = job_.in.layout.width / kCodeStep;
    for (int step = 0; step < kStages - 1; ++step) copy(step, steps, stages);
    each_output([&](int m, int n, int i, int row, int column) {
      totals_[m][n][i] = before_blocks(job_, task_, task_.row(row), task_.output(column));
    });
    for (int block = 0; block < job_.in.layout.parts; ++block) {
      Sums<Planes> sums[kHigh][kWide];
      for (int step = block * kBlockSteps; step < lesser(steps, (block + 1) * kBlockSteps);
           ++step) {
        wait_for_copies<kStages - 2>();
        __syncthreads();
        copy(step + kStages - 1, steps, stages);
        if (first_row() < task_.rows && first_column() < task_.outputs) {
          add(stages[step % kStages], sums);
        }
      }
      // Offsets from the tile's own scales take half the registers that pointers would.
      const int parts = job_.in.layout.parts;
      const float* of_inputs = job_.in.scales_of(task_.first) + block;
      const float* of_weights = task_.matrix.weights.scales_of(task_.first_output) + block;
      each_output([&](int m, int n, int i, int row, int column) {
        const float input_scale = of_inputs[lesser(row, task_.rows - 1) * parts];
        const float weight_scale = of_weights[lesser(column, task_.outputs - 1) * parts];
        float& total = totals_[m][n][i];
        total = after_block(sums[m][n].as_float(i), input_scale, weight_scale, total);
      });
    }
    each_output([&](int m, int n, int i, int row, int column) {
      if (row >= task_.rows || column >= task_.outputs) return;
      job_.out[task_.first + row][task_.first_output + column] = totals_[m][n][i];
    });
  }

 private:
  // A warp has `kHigh` runs of 16 outputs, by `kWide` of 8 rows.
  static constexpr int kWide = 4, kWarpsAcross = Job::kRows / (8 * kWide);
  static constexpr int kHigh = Job::kOutputs / 16 * kWarpsAcross / (Job::kThreads / kWarp);

  static int first_row() { return warp() % kWarpsAcross * 8 * kWide; }
  static int first_column() { return warp() / kWarpsAcross * 16 * kHigh; }

  template <class Body>
  LOGITD_INLINE void each_output(Body body) const {
    LOGITD_UNROLL
    for (int at = 0; at < kHigh * kWide * 4; ++at) {
      const int m = at / (4 * kWide), n = at / 4 % kWide, i = at % 4;
      body(m, n, i, first_row() + 8 * n + 2 * quarter() + i % 2,
           first_column() + 16 * m + lane_group() + i / 2 * 8);
    }
  }

  // Every step is a group of copies, even past the end, so that a wait counts back by steps.
  LOGITD_INLINE void copy(int step, int steps, Step (&stages)[kStages]) const {
    LOGITD_UNROLL
    for (int first = 0; first < Job::kOutputs + Job::kRows; first += Job::kThreads / 4) {
      const int line = first + thread() / 4;
      const std::byte* from = first < Job::kOutputs ? task_.matrix.weights.row(task_.output(line))
                                                    : job_.in.row(task_.row(line - Job::kOutputs));
      LOGITD_UNROLL
      for (int p = 0; p < Planes; ++p) {
        if (step >= steps) continue;
        copy_async(&stages[step % kStages].quarters[p][line][quarter()],
                   from + p * job_.in.layout.width + step * kCodeStep + quarter() * kQuarter);
      }
    }
    commit_copies();
  }

  LOGITD_INLINE void add(const Step& step, Sums<Planes> (&sums)[kHigh][kWide]) const {
    const auto codes = [&](int first) {
      const auto* line = reinterpret_cast<const std::byte*>(step.quarters[0][first + lane_group()]);
      return own_codes<Planes>(line, sizeof step.quarters[0]);
    };
    LOGITD_UNROLL
    for (int m = 0; m < kHigh; ++m) {
      const Codes<Planes> upper = codes(first_column() + 16 * m);
      const Codes<Planes> lower = codes(first_column() + 16 * m + 8);
      LOGITD_UNROLL
      for (int n = 0; n < kWide; ++n) {
        sums[m][n].add(upper, lower, codes(Job::kOutputs + first_row() + 8 * n));
      }
    }
  }

  const Job& job_;
  const Task& task_;
  float totals_[kHigh][kWide][4];
};

template <int Planes, class Job>
LOGITD_INLINE void multiply_integers(const Job& job) {
  using Tiling = IntegerTile<Job, Planes>;
  __shared__ typename Tiling::Step stages[Tiling::kStages];
  const Task task(job);
  if (task.rows > 0) Tiling(job, task).multiply(stages);
}

void run(const MultiplyInt8& job) { multiply_integers<1>(job); }
void run(const MultiplyInt16& job) { multiply_integers<2>(job); }

}  // namespace
}  // namespace logitd::cuda
