// Matrix products on inputs that are rounded to bfloat16, in the order of `vdpbf16ps`: for each
// pair of inputs, a fused multiply-add with the odd one and then another with the even one.
#pragma once

#include "multiply_blocks.h"

namespace logitd {
namespace {

// To nearest even, with denormals flushed. The bfloat16 is the upper half of the result.
LOGITD_INLINE uint32_t round_to_bfloat16(float x) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  const uint32_t size = bits & 0x7fffffff, nearest = bits + 0x7fff + (bits >> 16 & 1);
  const uint32_t quiet = bits | 0x400000, zero = bits ^ size;
  return (size > 0x7f800000 ? quiet : size < 0x800000 ? zero : nearest) & 0xffff0000;
}

void round_row(const float* __restrict in, int depth, float* __restrict out) {
  for (int k = 0; k < depth; ++k) {
    const uint32_t bits = round_to_bfloat16(in[k]);
    std::memcpy(out + k, &bits, sizeof bits);
  }
  if (depth % 2) out[depth] = 0;
}

LOGITD_INLINE void round_to_pairs(const float* __restrict in, int depth, float* __restrict out) {
  const auto write = [out](int pair, float even, float odd) {
    const uint32_t word = round_to_bfloat16(odd) | round_to_bfloat16(even) >> 16;
    std::memcpy(out + pair, &word, sizeof word);
  };
  for (int pair = 0; pair < depth / 2; ++pair) write(pair, in[2 * pair], in[2 * pair + 1]);
  if (depth % 2) write(depth / 2, in[depth - 1], 0);
}

template <Maker Of>
void prepare_row(const float* in, int depth, WeightFormat format, Dtype products, float* out) {
  const bool rounded = products == Dtype::BFloat16;
  if (rounded && Of == Maker::Amd) {
    round_to_pairs(in, depth, out + PreparedRow(depth).pairs);
    if (format == WeightFormat::BFloat16) return;
  }
  if (rounded) round_row(in, depth, out);
  else std::memcpy(out, in, depth * sizeof(float));
  if (!needs_input_sums(format)) return;
  float* sums = out + PreparedRow(depth).sums;
  for (int first = 0, group = layout_of(format).group; first < depth; first += group) {
    Sum sum;
    for (int k = first; k < first + group; k += kLanes) sum.add(load(out + k), kLanes);
    *sums++ = sum_lanes(sum);
  }
}

template <Inputs How>
void multiply_pairs(Multiply job) {
  const FloatLayout layout(WeightFormat::BFloat16, Dtype::BFloat16, job.depth);
  if (How == Inputs::NativePairs) job.in += PreparedRow(job.depth).pairs;
  job.depth = (job.depth + 1) / 2;
  Tiling tiling(job, layout.chain / 2, layout.chain_bytes(), layout.bytes());
  tiling.chain_inputs = layout.chain / 2 * kStepInputs<How>;
  tiling.each_tile([&](int rows, int panels, bool long_turns) {
    if constexpr (kHasVectors) {
      multiply_abreast<WeightFormat::BFloat16, How>(rows, panels, tiling.tile, long_turns);
    } else {
      multiply_pairs_plainly(tiling.tile, rows, panels);
    }
  });
}

template <Maker Of>
void multiply_rounded(const Multiply& job) {
  constexpr Inputs kHow = Of == Maker::Amd ? Inputs::NativePairs : Inputs::Pairs;
  if (job.format == WeightFormat::BFloat16) return multiply_pairs<kHow>(job);
  if constexpr (kHow == Inputs::NativePairs) {
    if (is_quantised(job.format) && !has_float_codes(job.format) && !is_widened(job.format)) {
      return BlockProduct<kHow>(job).template run<Of>();
    }
  }
  multiply<Of>(job);
}

}  // namespace
}  // namespace logitd
