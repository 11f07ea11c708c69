// Turns floats into the rows that products take, and an embedding's rows back.
#pragma once

#include "../../integer/rounding.h"
#include "threads.h"

namespace logitd::cuda {
namespace {

// A warp takes a block of integers, and each thread so many neighbours.
constexpr int kOwnCodes = kIntegerBlock / kWarp;

LOGITD_INLINE float widened(const std::byte* row, WeightFormat format, int index) {
  if (format == WeightFormat::Float32) return reinterpret_cast<const float*>(row)[index];
  const uint16_t half = reinterpret_cast<const uint16_t*>(row)[index];
  return format == WeightFormat::Float16 ? half_to_float(half)
                                         : __uint_as_float(uint32_t(half) << 16);
}

LOGITD_INLINE const std::byte* source_row(const Preparing& job) {
  return job.from + (job.sources ? job.sources[blockIdx.x] : blockIdx.x) * job.stride;
}

// Weights are padded with -0 and inputs with 0, whose product changes no sum, even in its sign.
void run(const PadRows& job) {
  const Layout& layout = job.to.layout;
  const int column = own_column(job), place = column % layout.padded_chain;
  if (column >= layout.width) return;
  const int input = column / layout.padded_chain * layout.chain + place;
  const bool exists = place < layout.chain && input < layout.depth;
  const std::byte* from = source_row(job);
  std::byte* to = job.to.row(blockIdx.x);
  if (layout.format == WeightFormat::Float32) {
    const float padding = job.are_weights ? -0.f : 0.f;
    reinterpret_cast<float*>(to)[column] = exists ? widened(from, layout.format, input) : padding;
  } else {
    const auto* halves = reinterpret_cast<const uint16_t*>(from);
    reinterpret_cast<uint16_t*>(to)[column] = exists ? halves[input] : 0x8000;
  }
}

// The sums of rounding.h's `hadamard`, which pair the nearest first.
LOGITD_INLINE void warp_hadamard(float (&x)[kOwnCodes], int size) {
  LOGITD_UNROLL
  for (int step = 1; step < kOwnCodes; step *= 2) {
    LOGITD_UNROLL
    for (int i = 0; i < kOwnCodes; ++i) {
      if (i & step) continue;
      const float low = x[i], high = x[i | step];
      x[i] = low + high, x[i | step] = low - high;
    }
  }
  for (int step = 1; step * kOwnCodes < size; step *= 2) {
    LOGITD_UNROLL
    for (int i = 0; i < kOwnCodes; ++i) {
      const float other = __shfl_xor_sync(kWholeWarp, x[i], step);
      x[i] = lane() & step ? other - x[i] : x[i] + other;
    }
  }
}

// For a block that a warp holds. each(body) calls body(x) with this thread's numbers.
template <Limit By, class Code, class Each>
LOGITD_INLINE Rounding warp_rounding(Each each) {
  int32_t most = 0;
  each([&](float x) { most = greater(most, size_bits(x)); });
  const float largest = bit_cast<float>(across_lanes(most, Larger()));
  return rounding_for<By, Code>(largest, [&](Squares square) {
    int32_t sum = 0;
    each([&](float x) { sum += square(x); });
    return across_lanes(sum, Plus());
  });
}

LOGITD_INLINE int32_t code_of(float x, Rounding rounding) {
  return rounding.factor == 0 ? 0 : rounded(x * rounding.factor);
}

// The block of a row that this warp takes, in a grid with a warp for each.
struct OwnBlock {
  LOGITD_INLINE OwnBlock(int threads, int depth)
      : index(blockIdx.y * (threads / kWarp) + warp()),
        size(lesser(kIntegerBlock, depth - index * kIntegerBlock)),
        padded(int(round_up(greater(size, 0), kSlab))),
        place(lane() * kOwnCodes),
        column(index * kIntegerBlock + place) {}

  const int index, size, padded;
  const int place, column;  // of this thread's first number, in the block and in the row
};

template <class Code>
LOGITD_INLINE void round_own_block(const RoundRows& job) {
  const Layout& layout = job.to.layout;
  const OwnBlock block(RoundRows::kThreads, layout.depth);
  if (block.size <= 0) return;
  const std::byte* from = source_row(job);
  float x[kOwnCodes] = {};
  LOGITD_UNROLL
  for (int i = 0; i < kOwnCodes; ++i) {
    if (block.place + i >= block.size) continue;
    x[i] = widened(from, layout.format, block.column + i);
    if (job.centre) x[i] -= job.centre[block.column + i];
    if (sizeof(Code) == 1) x[i] *= sign_of(block.place + i);
  }
  if (sizeof(Code) == 1) warp_hadamard(x, rotation_size(block.padded));
  const Rounding rounding = warp_rounding<Limit::Norm, Code>([&](auto body) {
    LOGITD_UNROLL
    for (int i = 0; i < kOwnCodes; ++i) {
      if (block.place < block.padded) body(x[i]);
    }
  });

  uint64_t low = 0, high = 0;
  LOGITD_UNROLL
  for (int i = 0; i < kOwnCodes; ++i) {
    const uint32_t code = code_of(x[i], rounding);
    low |= uint64_t(code & 255) << 8 * i, high |= uint64_t(code >> 8 & 255) << 8 * i;
  }
  if (block.column >= layout.width) return;
  auto* to = reinterpret_cast<uint64_t*>(job.to.row(blockIdx.x) + block.column);
  if (sizeof(Code) == 1) to[0] = low;
  else to[0] = high, to[layout.width / sizeof low] = low;
  const int divisor = sizeof(Code) == 1 && job.are_weights ? rotation_size(block.padded) : 1;
  if (lane() == 0) job.to.scales_of(blockIdx.x)[block.index] = rounding.scale / float(divisor);
}

void run(const RoundRows& job) {
  with_code(job.to.layout.products, [&](auto code) { round_own_block<decltype(code)>(job); });
}

void run(const Embed& job) {
  const Layout& layout = job.table.layout;
  const OwnBlock block(Embed::kThreads, layout.depth);
  if (block.size <= 0) return;
  const int index = job.indices[blockIdx.x];
  const std::byte* row = job.table.row(index);
  float* out = job.out[blockIdx.x] + block.column;
  if (!is_integer(layout.products)) {
    for (int i = 0; i < lesser(kOwnCodes, block.size - block.place); ++i) {
      const int input = block.column + i;
      const int at = input / layout.chain * layout.padded_chain + input % layout.chain;
      out[i] = widened(row, layout.format, at) * job.scale;
    }
    return;
  }
  const bool is_rotated = layout.products == Dtype::Int8;
  float x[kOwnCodes] = {};
  LOGITD_UNROLL
  for (int i = 0; i < kOwnCodes; ++i) {
    if (block.place >= block.padded) continue;
    const int high = int8_t(row[block.column + i]);
    x[i] = float(is_rotated ? high : high * 256 + uint8_t(row[layout.width + block.column + i]));
  }
  if (is_rotated) warp_hadamard(x, rotation_size(block.padded));
  const float scale = job.table.scales_of(index)[block.index];
  LOGITD_UNROLL
  for (int i = 0; i < kOwnCodes; ++i) {
    if (block.place + i >= block.size) continue;
    out[i] = x[i] * (is_rotated ? scale * sign_of(block.place + i) : scale) * job.scale;
  }
}

}  // namespace
}  // namespace logitd::cuda
