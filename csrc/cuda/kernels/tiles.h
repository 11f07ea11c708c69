// What the products share: a block's rows, and the tensor cores' view of codes.
#pragma once

#include "threads.h"

namespace logitd::cuda {
namespace {

// A block's share of a product. Rows and outputs past its end repeat its last, and are not written.
struct Task {
  template <class Job>
  LOGITD_INLINE explicit Task(const Job& job)
      : matrix(job.matrix),
        first(blockIdx.x * Job::kRows),
        rows(lesser(Job::kRows, job.rows - first)),
        first_output(blockIdx.y * Job::kOutputs),
        outputs(lesser(Job::kOutputs, job.outputs - first_output)) {
    if (!job.tiles) return;
    const Tile tile = job.tiles[blockIdx.x];
    matrix = job.matrices[tile.matrix], first = tile.first, rows = tile.rows;
  }

  LOGITD_INLINE int row(int index) const { return first + lesser(index, rows - 1); }
  LOGITD_INLINE int output(int index) const { return first_output + lesser(index, outputs - 1); }

  Matrix matrix;
  int first, rows, first_output, outputs;
};

// For the tensor cores, a warp is eight groups of four threads. A group holds one row's codes for a
// step, and each of its threads a quarter of them.
inline int lane_group() { return lane() / 4; }
inline int quarter() { return lane() % 4; }
constexpr int kQuarter = kCodeStep / 4;

template <int Planes>
struct Codes {
  Four<uint32_t> planes[Planes];
};

// This thread's quarter of the step that begins here. The planes are `width` apart.
template <int Planes>
LOGITD_INLINE Codes<Planes> own_codes(const std::byte* step, int width) {
  Codes<Planes> codes;
  LOGITD_UNROLL
  for (int p = 0; p < Planes; ++p) {
    codes.planes[p] = four_at<uint32_t>(step + p * width + quarter() * kQuarter);
  }
  return codes;
}

// Exact sums for 16 rows of one side and 8 of the other. A thread's sum `i` is that of the rows
// `lane_group() + i / 2 * 8` and `2 * quarter() + i % 2`.
//
// The instruction takes a step's codes in another order, which is the same on both sides.
template <int Planes>
class Sums {
 public:
  // `upper` and `lower` are of the first eight rows and of the others.
  LOGITD_INLINE void add(const Codes<Planes>& upper, const Codes<Planes>& lower,
                         const Codes<Planes>& other) {
    add_planes<0, 0>(upper, lower, other);
    if constexpr (Planes == 2) {
      add_planes<0, 1>(upper, lower, other), add_planes<1, 0>(upper, lower, other);
      add_planes<1, 1>(upper, lower, other);
    }
  }

  // The parts may wrap around, as the whole is below 2^31.
  LOGITD_INLINE uint32_t operator[](int i) const {
    uint32_t sum = 0;
    LOGITD_UNROLL
    for (int part = 0; part < 2 * Planes - 1; ++part) sum = (sum << 8) + parts_[part][i];
    return sum;
  }
  LOGITD_INLINE float as_float(int i) const { return float(int32_t((*this)[i])); }

 private:
  template <int A, int B>
  LOGITD_INLINE void add_planes(const Codes<Planes>& upper, const Codes<Planes>& lower,
                                const Codes<Planes>& other) {
    const auto &top = upper.planes[A].at, &bottom = lower.planes[A].at, &right = other.planes[B].at;
    LOGITD_UNROLL
    for (int i = 0; i < 4; i += 2) {
      multiply_bytes<A == 0, B == 0>(parts_[A + B], {top[i], bottom[i], top[i + 1], bottom[i + 1]},
                                     {right[i], right[i + 1]});
    }
  }

  int32_t parts_[2 * Planes - 1][4] = {};
};

// sums[r][c] += a[r] * b[c], as one step of each one's chain.
LOGITD_INLINE void add_outer(Four<float> (&sums)[4], Four<float> a, Four<float> b) {
  LOGITD_UNROLL
  for (int i = 0; i < 16; ++i) {
    sums[i / 4].at[i % 4] = fmaf(a.at[i / 4], b.at[i % 4], sums[i / 4].at[i % 4]);
  }
}

}  // namespace
}  // namespace logitd::cuda
