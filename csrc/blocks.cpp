#include "blocks.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <utility>

#include "require.h"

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

uint32_t bits_at(const uint8_t* from, int bit, int count) {
  uint32_t bits = from[bit / 8];
  if (bit % 8 + count > 8) bits |= from[bit / 8 + 1] << 8;
  return bits >> bit % 8 & ((1 << count) - 1);
}

// Each record of `Stride` bytes has `Count` numbers of `Bits` side by side, from its bit `First`.
template <int Stride, int First, int Bits, int Count = 1>
void records(const uint8_t* from, int count, uint8_t* out) {
  for (int i = 0; i < count; ++i) {
    out[i] = bits_at(from + i / Count * Stride, First + i % Count * Bits, Bits);
  }
}

// IQ1_S has three high bits of four indices in a half, and then a scale and one top bit for all.
void high_bits_and_shared_bit(const uint8_t* from, int count, uint8_t* out) {
  records<2, 0, 3, 4>(from, count, out);
  for (int i = 0; i < count; ++i) out[i] |= from[i / 4 * 2 + 1] >> 7 << 3;
}

// Eight signs to a number. Of seven, the eighth makes their count even. The quads of each slab are
// put in the order 0, 2, 4, 6, 1, 3, 5, 7, so that one shift brings two to their codes.
template <int Stride, int First, int Bits, int Count = 1>
void signs(const uint8_t* from, int count, uint8_t* out) {
  uint8_t eights[kLargestBlock / 8];
  records<Stride, First, Bits, Count>(from, count / 8, eights);
  for (int i = 0; i < count / 8; ++i) {
    const int all = Bits == 8 ? eights[i] : eights[i] | __builtin_parity(eights[i]) << 7;
    uint8_t* to = out + i / 4 * kSlab + i % 4 * 4;
    for (int j = 0; j < 8; ++j) to[j / 4 * 16 + j % 4] = all >> j & 1;
  }
}

// IQ1_M keeps its factor in the top four bits of four halves.
void scattered_half(const uint8_t* from, int, uint8_t* out) {
  for (int i = 0; i < 2; ++i) out[i] = from[4 * i + 1] >> 4 | (from[4 * i + 3] & 0xf0);
}

// NVFP4 has no factor, but its levels are doubled.
void one_half(const uint8_t*, int, uint8_t* out) {
  const float half = 0.5f;
  std::memcpy(out, &half, sizeof half);
}

// ggml ignores a scale's sign, and takes the one that is not a number as zero.
void unsigned_floats(const uint8_t* from, int count, uint8_t* out) {
  for (int i = 0; i < count; ++i) out[i] = from[i] == 0x7f ? 0 : from[i] & 0x7f;
}

// With a grid, `low` and `high` are the indices'.
struct Format {
  const char* name;
  BlockLayout layout;
  int bytes;
  Field factors;  // as they lie, unless it has a reader
  Field low, high = {}, scales = {}, minimums = {}, signs = {};
};

constexpr int8_t kNonLinear[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
constexpr int8_t kTwiceE2M1[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
// Eight times -1, 0 and 1, with an eighth added or taken away.
constexpr int8_t kIq1[16] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7};
constexpr int8_t kIq2[16] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43};
constexpr int8_t kIq3Xxs[] = {4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
constexpr int8_t kIq3[] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};

constexpr int kGrids = int(WeightFormat::IQ3_S) - int(WeightFormat::IQ1_S) + 1;
alignas(64) uint16_t grid_entries[kGrids][2048];
bool is_grid_set[kGrids];

constexpr BlockLayout with_grid(int number, int run, int index_bits, int group,
                                const int8_t* levels, float unit) {
  return {Grid::kBlock, group, 4, 0, BlockLayout::OneHalf, 4, levels, BlockLayout::None,
          {run, index_bits, grid_entries[number]}, unit};
}

constexpr auto kOne = BlockLayout::OneHalf, kTwo = BlockLayout::TwoHalves;
constexpr auto kPower = BlockLayout::PowerOfTwo;
constexpr auto kFloat = BlockLayout::OneFloat, kZero = BlockLayout::FloatAndZero;
constexpr auto kFloatCodes = BlockLayout::FloatCodes, kFloatScales = BlockLayout::FloatScales;

// In the order of WeightFormat. A code is made signed in the field that has its top bit.
constexpr Format kFormats[] = {
    {"Q8_0", {32, 32, 8, 0, kOne}, 34, {0}, {2, runs<8, 32>}},
    {"Q4_0", {32, 32, 4, 0, kOne}, 18, {0}, {2, runs<4, 16>, 8}},
    {"Q4_1", {32, 32, 4, 0, kTwo}, 20, {0}, {4, runs<4, 16>, 8}},
    {"Q5_0", {32, 32, 4, 1, kOne}, 22, {0}, {6, runs<4, 16>}, {2, runs<1, 1>, 1}},
    {"Q5_1", {32, 32, 4, 1, kTwo}, 24, {0}, {8, runs<4, 16>}, {4, runs<1, 1>, 1}},
    {"Q2_K", {256, 16, 2, 0, kTwo, 4}, 84, {80},
     {16, runs<2, 32>, 2}, {}, {0, nibbles<0>}, {0, nibbles<4>}},
    {"Q3_K", {256, 16, 2, 1, kOne, 8}, 110, {108},
     {32, runs<2, 32>}, {0, runs<1, 32>, 1}, {96, four_and_two_bits<8, 4, false>, 32}},
    {"Q4_K", {256, 32, 4, 0, kTwo, 8}, 144, {0},
     {16, runs<4, 32>, 8}, {}, {4, six_bits<0>}, {4, six_bits<1>}},
    {"Q5_K", {256, 32, 4, 1, kTwo, 8}, 176, {0},
     {48, runs<4, 32>}, {16, runs<1, 32>, 1}, {4, six_bits<0>}, {4, six_bits<1>}},
    {"Q6_K", {256, 16, 4, 2, kOne, 8}, 210, {208},
     {0, runs<4, 64>}, {128, runs<2, 32>, 2}, {192, runs<8, 16>}},
    {"IQ4_NL", {32, 32, 4, 0, kOne, 0, kNonLinear}, 18, {0}, {2, runs<4, 16>}},
    {"IQ4_XS", {256, 32, 4, 0, kOne, 8, kNonLinear}, 136, {0},
     {8, runs<4, 16>}, {}, {2, four_and_two_bits<1, 1, true>, 32}},
    {"MXFP4", {32, 32, 4, 0, kPower, 0, kTwiceE2M1}, 17, {0}, {1, runs<4, 16>}},
    // As _models/quantised/scaled.py writes them.
    {"INT4_32", {32, 32, 4, 0, kFloat}, 20, {0}, {4, runs<4, 1>, 8}},
    {"INT4_64", {64, 32, 4, 0, kFloat}, 36, {0}, {4, runs<4, 1>, 8}},
    {"INT4_128", {128, 32, 4, 0, kFloat}, 68, {0}, {4, runs<4, 1>, 8}},
    {"UINT4_32", {32, 32, 4, 0, kZero}, 21, {0}, {5, runs<4, 1>, 8}},
    {"UINT4_64", {64, 32, 4, 0, kZero}, 37, {0}, {5, runs<4, 1>, 8}},
    {"UINT4_128", {128, 32, 4, 0, kZero}, 69, {0}, {5, runs<4, 1>, 8}},
    {"INT8_32", {32, 32, 8, 0, kFloat}, 36, {0}, {4, runs<8, 32>, 128}},
    {"UINT8_32", {32, 32, 8, 0, kZero}, 37, {0}, {5, runs<8, 32>, 128}},
    {"FP4_64", {64, 16, 4, 0, kFloat, 8, kTwiceE2M1, kFloatScales}, 40, {0},
     {8, runs<4, 1>}, {}, {4, runs<8, 4>}},
    {"FP8_32", {32, 32, 8, 0, kFloat, 0, nullptr, kFloatCodes}, 36, {0}, {4, runs<8, 32>}},
    {"FP8_128", {128, 32, 8, 0, kFloat, 0, nullptr, kFloatCodes}, 132, {0}, {4, runs<8, 32>}},
    {"NVFP4", {64, 16, 4, 0, kFloat, 8, kTwiceE2M1, kFloatScales}, 36, {0, one_half},
     {4, runs<4, 8>}, {}, {0, unsigned_floats}},
    {"IQ1_S", with_grid(0, 8, 11, 32, kIq1, 0.125f), 50, {0},
     {2, runs<8, 32>}, {34, high_bits_and_shared_bit}, {34, records<2, 12, 3>}},
    {"IQ1_M", with_grid(1, 8, 11, 16, kIq1, 0.125f), 56, {48, scattered_half},
     {0, runs<8, 32>}, {32, runs<4, 1>}, {48, records<2, 0, 3, 4>}},
    {"IQ2_XXS", with_grid(2, 8, 8, 32, kIq2, 0.125f), 66, {0},
     {2, records<8, 0, 8, 4>}, {}, {2, records<8, 60, 4>}, {}, {2, signs<8, 32, 7, 4>}},
    {"IQ2_XS", with_grid(3, 8, 9, 16, kIq2, 0.125f), 74, {0},
     {2, records<2, 0, 8>}, {2, records<2, 8, 1>}, {66, runs<4, 1>}, {}, {2, signs<2, 9, 7>}},
    {"IQ2_S", with_grid(4, 8, 10, 16, kIq2, 0.125f), 82, {0},
     {2, runs<8, 32>}, {66, runs<2, 1>}, {74, runs<4, 1>}, {}, {34, signs<1, 0, 8>}},
    {"IQ3_XXS", with_grid(5, 4, 8, 32, kIq3Xxs, 0.25f), 98, {0},
     {2, runs<8, 32>}, {}, {66, records<4, 28, 4>}, {}, {66, signs<4, 0, 7, 4>}},
    {"IQ3_S", with_grid(6, 4, 9, 32, kIq3, 1), 110, {0},
     {2, runs<8, 32>}, {66, runs<1, 1>}, {106, runs<4, 1>}, {}, {74, signs<1, 0, 8>}},
};
static_assert(std::size(kFormats) == int(WeightFormat::IQ3_S) - int(WeightFormat::Q8_0) + 1);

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
  const uint8_t* factors = block + format.factors.offset;
  uint8_t read[4];
  if (format.factors.read) format.factors.read(factors, 1, read), factors = read;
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

void pack_codes(const Format& format, const uint8_t* block, std::byte* codes) {
  const BlockLayout& layout = format.layout;
  if (const Grid& grid = layout.grid; grid.run) {
    Planes{codes, 8, grid.runs()}.write(format.low, block);
    Planes{codes + plane_bytes(grid.runs(), 8), grid.high_bits(), grid.runs()}
        .write(format.high, block);
    return Planes{codes + grid.indices_bytes(), 1, layout.block}.write(format.signs, block);
  }
  const int slabs = layout.block / kSlab;
  const size_t low_bytes = plane_bytes(kSlab, layout.low_bits), stride = layout.codes_bytes(kSlab);
  Planes{codes, layout.low_bits, kSlab, slabs, stride}.write(format.low, block);
  Planes{codes + low_bytes, layout.high_bits, kSlab, slabs, stride}.write(format.high, block);
}

int grid_number(WeightFormat format) { return int(format) - int(WeightFormat::IQ1_S); }

}  // namespace

void set_grid(WeightFormat quantised, const std::vector<uint8_t>& ranks) {
  const int number = grid_number(quantised);
  require(number >= 0, "the format has no grid");
  const Grid& grid = layout_of(quantised).grid;
  require(ranks.size() == size_t(grid.run) << grid.index_bits, "a grid has the wrong size");
  if (std::exchange(is_grid_set[number], true)) return;
  for (size_t i = 0; i < ranks.size(); ++i) {
    // A word of codes has its first quad in the low halves of its bytes. Its upper two bytes are
    // folded into the spare bits of the lower two.
    const int k = i % grid.run, byte = byte_in_quad(k % 4);
    const int folded = grid.run == 4 ? byte / 2 * 4 : k / 4 * 4 + byte / 2 * 2;
    grid_entries[number][i / grid.run] |= ranks[i] << (byte % 2 * 8 + folded);
  }
}

void check_rows(WeightFormat format, int depth) {
  require(depth > 0, "a row cannot be empty");
  require(!is_quantised(format) || depth % layout_of(format).block == 0,
          "a row must be whole blocks");
  require(grid_number(format) < 0 || is_grid_set[grid_number(format)], "a grid has not been set");
}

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
  const size_t header_bytes = layout.header_bytes(), codes_bytes = layout.codes_bytes(layout.block);
  const auto* block = reinterpret_cast<const uint8_t*>(row);
  for (int first = 0; first < depth; first += kBlockChain) {
    const int chain = std::min(kBlockChain, depth - first);
    std::byte* header = panel + layout.bytes(first);
    std::byte* codes = header + layout.headers_bytes(chain) + 4 * lane;
    for (int k = 0; k < chain; k += layout.block) {
      pack_header(format, block, header, lane);
      pack_codes(format, block, codes);
      block += format.bytes, header += header_bytes, codes += codes_bytes;
    }
  }
}

}  // namespace logitd
