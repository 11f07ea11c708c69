#include "blocks.h"

#include <algorithm>
#include <cstring>
#include <iterator>

namespace logitd {
namespace {

constexpr int kLargestBlock = 256;

// Some bits of each of a block's numbers, and where a file has them.
struct Field {
  int offset = 0;
  void (*read)(const uint8_t* from, int count, uint8_t* out) = nullptr;
  int zero = 0;  // the file's number that stands for 0
};

// `Run` bytes hold as many numbers in their lowest bits, the next in the bits above, and so on.
template <int Bits, int Run>
void runs(const uint8_t* __restrict from, int count, uint8_t* __restrict out) {
  for (const uint8_t* end = out + count; out < end; from += Run) {
    for (int shift = 0; shift < 8; shift += Bits, out += Run) {
      for (int i = 0; i < Run; ++i) out[i] = from[i] >> shift & ((1 << Bits) - 1);
    }
  }
}

template <int Shift>
void nibbles(const uint8_t* from, int count, uint8_t* out) {
  for (int i = 0; i < count; ++i) out[i] = from[i] >> Shift & 15;
}

// Twelve bytes hold eight scales (0) and eight minimums (1). The last four of each have their low
// bits in the last four bytes, and their high bits above the first four.
template <int Which>
void six_bits(const uint8_t* from, int, uint8_t* out) {
  for (int i = 0; i < 4; ++i) {
    const uint8_t first = from[4 * Which + i];
    out[i] = first & 63;
    out[i + 4] = (from[8 + i] >> 4 * Which & 15) | first >> 6 << 4;
  }
}

// Scales in two fields: four bits, and two more that follow them or come `Before`.
template <int LowRun, int HighRun, bool Before>
void four_and_two_bits(const uint8_t* from, int count, uint8_t* out) {
  uint8_t high[kLargestBlock];
  runs<4, LowRun>(from + (Before ? count / 4 : 0), count, out);
  runs<2, HighRun>(from + (Before ? 0 : count / 2), count, high);
  for (int i = 0; i < count; ++i) out[i] |= high[i] << 4;
}

struct Format {
  const char* name;
  BlockLayout layout;
  int bytes, factors_offset;
  Field low, high = {}, scales = {}, minimums = {};
};

constexpr int8_t kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t kTwiceE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

constexpr auto kOne = BlockLayout::OneHalf, kTwo = BlockLayout::TwoHalves;
constexpr auto kPower = BlockLayout::PowerOfTwo;
constexpr auto kFloat = BlockLayout::OneFloat, kZero = BlockLayout::FloatAndZero;
constexpr auto kFloatCodes = BlockLayout::FloatCodes, kFloatScales = BlockLayout::FloatScales;

// In the order of WeightFormat. A code is made signed in the field that has its top bit.
constexpr Format kFormats[] = {
    {"Q8_0", {32, 32, 8, 0, kOne}, 34, 0, {2, runs<8, 32>}},
    {"Q4_0", {32, 32, 4, 0, kOne}, 18, 0, {2, runs<4, 16>, 8}},
    {"Q4_1", {32, 32, 4, 0, kTwo}, 20, 0, {4, runs<4, 16>, 8}},
    {"Q5_0", {32, 32, 4, 1, kOne}, 22, 0, {6, runs<4, 16>}, {2, runs<1, 1>, 1}},
    {"Q5_1", {32, 32, 4, 1, kTwo}, 24, 0, {8, runs<4, 16>}, {4, runs<1, 1>, 1}},
    {"Q2_K", {256, 16, 2, 0, kTwo, 4}, 84, 80,
     {16, runs<2, 32>, 2}, {}, {0, nibbles<0>}, {0, nibbles<4>}},
    {"Q3_K", {256, 16, 2, 1, kOne, 8}, 110, 108,
     {32, runs<2, 32>}, {0, runs<1, 32>, 1}, {96, four_and_two_bits<8, 4, false>, 32}},
    {"Q4_K", {256, 32, 4, 0, kTwo, 8}, 144, 0,
     {16, runs<4, 32>, 8}, {}, {4, six_bits<0>}, {4, six_bits<1>}},
    {"Q5_K", {256, 32, 4, 1, kTwo, 8}, 176, 0,
     {48, runs<4, 32>}, {16, runs<1, 32>, 1}, {4, six_bits<0>}, {4, six_bits<1>}},
    {"Q6_K", {256, 16, 4, 2, kOne, 8}, 210, 208,
     {0, runs<4, 64>}, {128, runs<2, 32>, 2}, {192, runs<8, 16>}},
    {"IQ4_NL", {32, 32, 4, 0, kOne, 0, kNonLinear}, 18, 0, {2, runs<4, 16>}},
    {"IQ4_XS", {256, 32, 4, 0, kOne, 8, kNonLinear}, 136, 0,
     {8, runs<4, 16>}, {}, {2, four_and_two_bits<1, 1, true>, 32}},
    {"MXFP4", {32, 32, 4, 0, kPower, 0, kTwiceE2M1}, 17, 0, {1, runs<4, 16>}},
    // As _models/quantised/scaled.py writes them.
    {"INT4_32", {32, 32, 4, 0, kFloat}, 20, 0, {4, runs<4, 1>, 8}},
    {"INT4_64", {64, 32, 4, 0, kFloat}, 36, 0, {4, runs<4, 1>, 8}},
    {"INT4_128", {128, 32, 4, 0, kFloat}, 68, 0, {4, runs<4, 1>, 8}},
    {"UINT4_32", {32, 32, 4, 0, kZero}, 21, 0, {5, runs<4, 1>, 8}},
    {"UINT4_64", {64, 32, 4, 0, kZero}, 37, 0, {5, runs<4, 1>, 8}},
    {"UINT4_128", {128, 32, 4, 0, kZero}, 69, 0, {5, runs<4, 1>, 8}},
    {"INT8_32", {32, 32, 8, 0, kFloat}, 36, 0, {4, runs<8, 32>, 128}},
    {"UINT8_32", {32, 32, 8, 0, kZero}, 37, 0, {5, runs<8, 32>, 128}},
    {"FP4_64", {64, 16, 4, 0, kFloat, 8, kTwiceE2M1, kFloatScales}, 40, 0,
     {8, runs<4, 1>}, {}, {4, runs<8, 4>}},
    {"FP8_32", {32, 32, 8, 0, kFloat, 0, nullptr, kFloatCodes}, 36, 0, {4, runs<8, 32>}},
    {"FP8_128", {128, 32, 8, 0, kFloat, 0, nullptr, kFloatCodes}, 132, 0, {4, runs<8, 32>}},
};
static_assert(std::size(kFormats) == int(WeightFormat::FP8_128) - int(WeightFormat::Q8_0) + 1);

const Format& find(WeightFormat format) { return kFormats[int(format) - int(WeightFormat::Q8_0)]; }

// Where one output's numbers go: into planes of `count`, which lie `stride` bytes apart.
struct Planes {
  std::byte* to;
  int bits, count, planes = 1;
  size_t stride = 0;

  void write(const Field& field, const uint8_t* block) const {
    if (!field.read) return;
    uint8_t numbers[kLargestBlock];
    field.read(block + field.offset, planes * count, numbers);
    const uint8_t zero = field.zero, mask = (1 << bits) - 1;
    const int changed = zero ? planes * count : 0;
    for (int i = 0; i < changed; ++i) numbers[i] = (numbers[i] - zero) & mask;
    switch (bits) {
      case 1: return write<1>(numbers);
      case 2: return write<2>(numbers);
      case 4: return write<4>(numbers);
      default: return write<8>(numbers);
    }
  }

  template <int Bits>
  void write(const uint8_t* numbers) const {
    const size_t length = plane_bytes(count, Bits), step = stride;
    std::byte* plane = to;
    for (int left = planes; left--; plane += step) {
      for (size_t at = 0; at < length; at += kPlaneRowBytes) {
        uint32_t word = 0, quad;
        for (int shift = 0; shift < 8; shift += Bits, numbers += 4) {
          std::memcpy(&quad, numbers, 4);
          word |= quad << shift;
        }
        word = (word & 0xff0000ff) | (word & 0xff00) << 8 | (word >> 8 & 0xff00);  // byte_in_quad
        std::memcpy(plane + at, &word, 4);
      }
    }
  }
};

void pack_header(const Format& format, const uint8_t* block, std::byte* header, int lane) {
  const BlockLayout& layout = format.layout;
  const uint8_t* factors = block + format.factors_offset;
  const int first = layout.scale_factor_bytes(), second = layout.minimum_factor_bytes();
  for (int i = 0; i < first; ++i) header[first * lane + i] = std::byte(factors[i]);
  std::byte* factor = header + first * kPanel + second * lane;
  for (int i = 0; i < second; ++i) factor[i] = std::byte(factors[first + i]);
  if (format.minimums.read) factor[1] ^= std::byte(0x80);  // these formats subtract them
  if (!layout.scale_bits) return;
  std::byte* scales = header + layout.factors_bytes() + 4 * lane;
  const int groups = layout.block / layout.group;
  Planes{scales, layout.scale_bits, groups}.write(format.scales, block);
  Planes{scales + layout.scales_bytes(), layout.scale_bits, groups}.write(format.minimums, block);
}

}  // namespace

const BlockLayout& layout_of(WeightFormat quantised) { return find(quantised).layout; }

std::vector<WeightFormat> block_formats() {
  std::vector<WeightFormat> formats;
  for (size_t i = 0; i < std::size(kFormats); ++i) {
    formats.push_back(WeightFormat(int(WeightFormat::Q8_0) + i));
  }
  return formats;
}

const char* name_of(WeightFormat quantised) { return find(quantised).name; }

size_t stored_bytes(WeightFormat quantised, int depth) {
  return size_t(depth / layout_of(quantised).block) * find(quantised).bytes;
}

void pack_blocks(WeightFormat quantised, const std::byte* row, int depth, std::byte* panel,
                 int lane) {
  const Format& format = find(quantised);
  const BlockLayout& layout = format.layout;
  const int slabs = layout.block / kSlab;
  const size_t header_bytes = layout.header_bytes();
  const size_t low_bytes = plane_bytes(kSlab, layout.low_bits);
  const size_t slab_bytes = low_bytes + plane_bytes(kSlab, layout.high_bits);
  const auto* block = reinterpret_cast<const uint8_t*>(row);
  for (int first = 0; first < depth; first += kBlockChain) {
    const int chain = std::min(kBlockChain, depth - first);
    std::byte* header = panel + layout.bytes(first);
    std::byte* codes = header + layout.headers_bytes(chain) + 4 * lane;
    for (int k = 0; k < chain; k += layout.block) {
      pack_header(format, block, header, lane);
      Planes{codes, layout.low_bits, kSlab, slabs, slab_bytes}.write(format.low, block);
      Planes{codes + low_bytes, layout.high_bits, kSlab, slabs, slab_bytes}
          .write(format.high, block);
      block += format.bytes, header += header_bytes, codes += slabs * slab_bytes;
    }
  }
}

}  // namespace logitd
