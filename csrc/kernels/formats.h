// How a matrix's weights, and inputs that are prepared for it, lie in memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../numerics.h"

namespace logitd {

// Floats, and then block formats. Most have ggml's names. Those that safetensors' quantisations
// become are named by a kind of code, and how many share a float32 scale.
enum class WeightFormat {
  Float32, Float16, BFloat16,
  Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4,
  INT4_32, INT4_64, INT4_128, UINT4_32, UINT4_64, UINT4_128, INT8_32, UINT8_32,
  FP4_64, FP8_32, FP8_128,
  NVFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S,
};

constexpr bool is_quantised(WeightFormat format) { return format >= WeightFormat::Q8_0; }
// Products in floats widen each of these weights first, and so have the bits of float32 weights.
constexpr bool is_widened(WeightFormat format) { return format >= WeightFormat::NVFP4; }

// Outputs of one panel of packed weights. Rows of activations are padded to a multiple of it.
constexpr int kPanel = 16;

// A quantised product is summed in chains of this much depth, and then one of the rest. Changing
// it changes the numerics.
constexpr int kBlockChain = 768;

// A plane holds small numbers for each output of a panel, as [word][output]. A word has
// 32 bits. Four consecutive numbers, a quad, take the same bits of its four bytes, and the next
// quad takes the bits above them. The middle two change places, so that a pair takes the same bits
// of the word's halves.
constexpr int byte_in_quad(int index) { return index == 1 ? 2 : index == 2 ? 1 : index; }
constexpr size_t kPlaneRowBytes = 4 * kPanel;
constexpr size_t plane_bytes(int count, int bits) { return size_t(count) * bits / 8 * kPanel; }

// Codes are stored a slab at a time: a plane of their low bits, and a plane of any high bits.
constexpr int kSlab = 32;

// IQ1 to IQ3 store an index for each run of four or eight codes, into a grid of such runs. In place
// of slabs, a block has a plane of the indices' low bytes, a plane of their other bits, and a plane
// of the codes' top bits. IQ1 lacks the last: a run's codes share the bit above its index.
struct Grid {
  static constexpr int kBlock = 256;

  int run = 0, index_bits = 0;
  const uint16_t* entries = nullptr;  // the codes of each run, as grids.h takes them

  constexpr int runs() const { return kBlock / run; }
  constexpr bool shares_top_bits() const { return index_bits > 10; }
  constexpr int high_bits() const { return index_bits - 8 + shares_top_bits(); }
  constexpr size_t indices_bytes() const { return plane_bytes(runs(), 8 + high_bits()); }
  constexpr size_t block_bytes() const {
    return indices_bytes() + plane_bytes(kBlock, !shares_top_bits());
  }
};

// A block format, repacked. Codes are signed. A weight is code * scale or, if there are minimums,
// (code + middle_code) * scale + minimum, rounded once. The weights of a group share a scale and a
// minimum. Those are its block's factors, each times a small integer if a block has several groups.
//
// Each chain of a panel holds its blocks' headers, and then its slabs. A header has the scales'
// factors, the minimums' factors, a plane of the scales' integers and a plane of the minimums'.
struct BlockLayout {
  enum Factors {
    OneHalf,
    TwoHalves,
    PowerOfTwo,    // a byte, for 2^(byte - 128)
    OneFloat,
    FloatAndZero,  // and a byte, which times the scale is minus the minimum
  };
  enum Floats { None, FloatCodes, FloatScales };  // which are E4M3 floats, and not integers

  int block, group;
  int low_bits, high_bits;
  Factors factors;
  int scale_bits = 0;
  const int8_t* levels = nullptr;  // if a code is looked up, by its four bits
  Floats floats = None;
  Grid grid = {};
  float odd_unit = 0;  // if not 0, a scale's integer s stands for 2s + 1 times this

  constexpr int code_bits() const { return low_bits + high_bits; }
  constexpr int middle_code() const { return 1 << (code_bits() - 1); }
  constexpr bool has_minimums() const { return factors == TwoHalves || factors == FloatAndZero; }
  constexpr int scale_factor_bytes() const {
    return factors == PowerOfTwo ? 1 : factors >= OneFloat ? 4 : 2;
  }
  constexpr int minimum_factor_bytes() const { return factors == TwoHalves ? 2 : has_minimums(); }
  constexpr size_t factors_bytes() const {
    return kPanel * (scale_factor_bytes() + minimum_factor_bytes());
  }
  constexpr size_t scales_bytes() const { return plane_bytes(block / group, scale_bits); }
  constexpr size_t header_bytes() const {
    return factors_bytes() + scales_bytes() * (has_minimums() ? 2 : 1);
  }
  constexpr size_t headers_bytes(int depth) const { return depth / block * header_bytes(); }
  constexpr size_t codes_bytes(int depth) const {
    return grid.run ? depth / block * grid.block_bytes() : plane_bytes(depth, code_bits());
  }
  constexpr size_t bytes(int depth) const { return headers_bytes(depth) + codes_bytes(depth); }

  // Where the header and the codes of the block that begins with an input lie in a panel.
  struct Place {
    size_t header, codes;
  };
  constexpr Place place_of(int input, int depth) const {
    const int before = input % kBlockChain, first = input - before;
    const int chain = depth - first < kBlockChain ? depth - first : kBlockChain;
    return {bytes(first) + headers_bytes(before),
            bytes(first) + headers_bytes(chain) + codes_bytes(before)};
  }
};

const BlockLayout& layout_of(WeightFormat quantised);

// A sum over floats is cut into equal chains of fused multiply-adds, as few as may be. That keeps
// the operands in cache and the rounding error small. Changing the cut changes the numerics.
//
// A panel is [input][output]. Bfloat16s lie as [pair of inputs][output][2] instead, so that widening
// takes one shift or one mask, and a chain of odd depth ends with zeros.
struct FloatLayout {
  static constexpr int kLongestChain = 768;

  // `vdpbf16ps` takes rounded inputs in pairs, so no chain of those ends inside one.
  constexpr FloatLayout(WeightFormat format, Dtype products, int depth)
      : depth(depth),
        size(format == WeightFormat::Float32 ? 4 : 2),
        together(format == WeightFormat::BFloat16 ? 2 : 1),
        chain(chain_for(depth, products == Dtype::BFloat16 ? together : 1)) {}

  constexpr size_t chain_bytes() const { return bytes_of(chain); }
  constexpr size_t bytes() const { return depth / chain * chain_bytes() + bytes_of(depth % chain); }

  // Calls body(input, offset) for each of one output's weights.
  template <class Body>
  void each_place(int lane, Body body) const {
    const int odd = together - 1;
    for (int first = 0; first < depth; first += chain) {
      const size_t start = first / chain * chain_bytes() + lane * together * size;
      for (int k = 0, n = depth - first < chain ? depth - first : chain; k < n; ++k) {
        body(first + k, start + size_t((k & ~odd) * kPanel + (k & odd)) * size);
      }
    }
  }

  int depth, size, together, chain;

 private:
  static constexpr int share(int n, int parts) { return (n + parts - 1) / parts; }
  static constexpr int chain_for(int depth, int step) {
    return share(depth, share(depth, kLongestChain) * step) * step;
  }
  constexpr size_t bytes_of(int inputs) const {
    return size_t(share(inputs, together)) * together * kPanel * size;
  }
};

size_t panel_bytes(WeightFormat format, Dtype products, int depth);

// Neither integer products nor `vdpbf16ps` can take those.
static inline bool has_float_codes(WeightFormat format) {
  return is_quantised(format) && layout_of(format).floats == BlockLayout::FloatCodes;
}

static inline bool needs_input_sums(WeightFormat format) {
  return is_quantised(format) && layout_of(format).has_minimums();
}

// A row of inputs that are rounded to bfloat16, or need sums, or both. It has room for them as
// floats, then two to a word, and then for each group's sum. These count floats from its start.
struct PreparedRow {
  constexpr explicit PreparedRow(int depth)
      : pairs((depth + kSlab - 1) / kSlab * kSlab),
        sums(pairs + pairs / 2),
        size(sums + pairs / 16) {}
  int pairs, sums, size;
};

}  // namespace logitd
