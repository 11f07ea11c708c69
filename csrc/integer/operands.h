// Makes the operands of a product: weights that are rounded at load, and rounded rows of inputs.
#pragma once

#include "dots.h"
#include "rounding.h"

namespace logitd {
namespace {

template <class Code>
constexpr Dtype kDtype = sizeof(Code) == 1 ? Dtype::Int8 : Dtype::Int16;
template <class Code>
constexpr uint32_t kWordBias = sizeof(Code) == 1 ? kByteBias * 0x01010101u : 0;

// `out` has room for whole vectors. Tensors in a file need not be aligned, hence the copies.
void read_floats(StoredRow row, int first, int n, float* out) {
  const auto gather = [&](auto* to) {
    const ptrdiff_t size = sizeof *to, step = row.stride * size;
    if (row.stride == 1) std::memcpy(to, row.data + first * size, n * size);
    else for (int i = 0; i < n; ++i) std::memcpy(to + i, row.data + (first + i) * step, size);
  };
  if (row.format == WeightFormat::Float32) return gather(out);
  uint16_t halves[kIntegerBlock] = {};
  gather(halves);
  if (row.format == WeightFormat::Float16) {
    const auto* bytes = reinterpret_cast<const std::byte*>(halves);
    for (int i = 0; i < n; i += kLanes) store(out + i, load_float16(bytes + 2 * i));
    return;
  }
  for (int i = 0; i < n; ++i) {
    const uint32_t bits = uint32_t(halves[i]) << 16;
    std::memcpy(out + i, &bits, sizeof bits);
  }
}

void pack_row(StoredRow row, int depth, Dtype products, std::byte* panel, int lane) {
  with_code(products, [&](auto code) {
    using Code = decltype(code);
    std::byte* to = panel + 4 * lane;
    for (int first = 0; first < depth; first += kIntegerBlock) {
      const int n = lesser(kIntegerBlock, depth - first), padded = int(round_up(n, kSlab));
      alignas(64) float weights[kIntegerBlock];
      alignas(64) Code codes[kIntegerBlock];
      read_floats(row, first, n, weights);
      float scale = round_padded(weights, n, codes);
      if (sizeof code == 1) scale /= float(rotation_size(padded));
      std::memcpy(to, &scale, 4);
      to += kPlaneRowBytes;
      for (int k = 0; k < padded; k += 4 / sizeof code, to += kPlaneRowBytes) {
        uint32_t word;
        std::memcpy(&word, codes + k, 4);
        word ^= kWordBias<Code>;
        std::memcpy(to, &word, 4);
      }
    }
  });
}

void widen_row(const std::byte* panel, Dtype products, int lane, int depth, float* out) {
  with_code(products, [&](auto code) {
    using Code = decltype(code);
    const std::byte* from = panel + 4 * lane;
    for (int first = 0; first < depth; first += kIntegerBlock) {
      const int n = lesser(kIntegerBlock, depth - first), padded = int(round_up(n, kSlab));
      alignas(64) float weights[kIntegerBlock], scale;
      Code codes[kIntegerBlock];
      std::memcpy(&scale, from, 4);
      from += kPlaneRowBytes;
      for (int k = 0; k < padded; k += 4 / sizeof code, from += kPlaneRowBytes) {
        uint32_t word;
        std::memcpy(&word, from, 4);
        word ^= kWordBias<Code>;
        std::memcpy(codes + k, &word, 4);
      }
      for (int k = 0; k < padded; ++k) weights[k] = codes[k];
      if (sizeof code == 1) hadamard(weights, padded);
      for (int k = 0; k < n; ++k) {
        out[first + k] = weights[k] * (sizeof code == 1 ? scale * kSigns.of[k] : scale);
      }
    }
  });
}

// How a file's codes go into a product.
constexpr bool is_small(const BlockLayout& layout) {
  return layout.code_bits() < 8 && !layout.levels;
}

constexpr int bias_of(const BlockLayout& layout, Dtype products) {
  return is_small(layout) ? layout.middle_code() : products == Dtype::Int8 ? kByteBias : 128;
}

// Bytes for the formats with longer blocks get scales that are powers of two. That errs less than
// one scale for the whole block, as ggml has it, and needs no more multiplications.
constexpr bool has_powers_of_two(const BlockLayout& layout, Dtype products) {
  return products == Dtype::Int8 && layout.block > kSlab;
}

// A sum that starts from the bits of `kRounder` times such a scale is, as a float, that much more
// than the scaled sum. So `scale` holds that offset, which is then subtracted.
constexpr bool has_offsets(const BlockLayout& layout, Dtype products) {
  return kOffsetsSums && has_powers_of_two(layout, products);
}

template <class Code>
LOGITD_INLINE void round_chunk(const float* in, int n, std::byte* out) {
  Code* codes = reinterpret_cast<Code*>(out + sizeof(GroupTerms));
  GroupTerms terms{0, round_padded(in, n, codes), 0};
  if constexpr (kWordBias<Code> != 0) {
    int16_t sum = 0;
    for (int i = 0; i < int(round_up(n, kSlab)); ++i) sum += codes[i];
    terms.start = -kByteBias * sum;
  }
  std::memcpy(out, &terms, sizeof terms);
}

// A file's codes cannot be rotated, so each slab of their inputs has its own scale.
template <class Code, int Group>
void round_slabs(const float* in, int n, const BlockLayout& layout, std::byte* out) {
  const int bias = bias_of(layout, kDtype<Code>);
  const bool in_halves = kSumsInHalves && sizeof(Code) == 1 && is_small(layout);
  const bool powers = has_powers_of_two(layout, kDtype<Code>);
  for (const float* end = in + n; in < end; in += kSlab) {
    int32_t pairs[kSlab / 2];
    Code codes[kSlab];
    const float scale =
        powers ? round_block<Limit::PowerOfTwo>(in, kSlab, codes) : round_block(in, kSlab, codes);
    for (int first = 0; first < kSlab; first += Group, out += group_bytes(kDtype<Code>, Group)) {
      const Code* some = codes + first;
      int32_t sum = 0;
      for (int i = 0; i < Group; ++i) sum += some[i];
      GroupTerms terms{-bias * sum, scale, float(sum) * scale};
      if (in_halves) {
        int32_t even = 0;
        for (int i = 0; i < Group; i += 2) even += some[i];
        terms.start = int32_t(uint16_t(-bias * even) | uint32_t(-bias * (sum - even)) << 16);
      }
      if (has_offsets(layout, kDtype<Code>)) {
        terms.scale *= kRounder;
        terms.start += bit_cast<int32_t>(terms.scale);
      }
      std::memcpy(out, &terms, sizeof terms);
      std::memcpy(pairs, some, Group * sizeof(Code));
      for (int i = 0; sizeof(Code) == 1 && i < Group / 4; ++i) {
        const uint32_t word = pairs[i];
        pairs[i] = (word & 0xff0000ff) | (word & 0xff00) << 8 |
                   (word >> 8 & 0xff00);  // byte_in_quad
      }
      std::memcpy(out + sizeof terms, pairs, Group * sizeof(Code));
    }
  }
}

void round_row(const float* in, int depth, WeightFormat format, Dtype products, float* out,
               size_t chunk_stride) {
  const int group = group_of(format);
  with_code(products, [&](auto code) {
    using Code = decltype(code);
    for (int first = 0; first < depth; first += kIntegerBlock, out += chunk_stride) {
      const int n = lesser(kIntegerBlock, depth - first);
      auto* to = reinterpret_cast<std::byte*>(out);
      if (group == kSlab) round_slabs<Code, kSlab>(in + first, n, layout_of(format), to);
      else if (group < kSlab) round_slabs<Code, kSlab / 2>(in + first, n, layout_of(format), to);
      else if (n == kIntegerBlock) round_chunk<Code>(in + first, kIntegerBlock, to);
      else round_chunk<Code>(in + first, n, to);
    }
  });
}

}  // namespace
}  // namespace logitd
