// Included by vec.h, inside its namespace. This is the definition that the other builds match.

struct Vec {
  float lane[kLanes];
};

template <class Lanes = Vec, class Lane>
LOGITD_INLINE Lanes each_lane(Lane lane) {
  Lanes v;
  for (int i = 0; i < kLanes; ++i) v.lane[i] = lane(i);
  return v;
}

template <class To, class From>
LOGITD_INLINE To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

#define LOGITD_OPERATOR(op)                                          \
  inline Vec operator op(Vec a, Vec b) {                             \
    return each_lane([&](int i) { return a.lane[i] op b.lane[i]; }); \
  }
LOGITD_OPERATOR(+)
LOGITD_OPERATOR(-)
LOGITD_OPERATOR(*)
LOGITD_OPERATOR(/)
#undef LOGITD_OPERATOR

inline Vec splat(float x) { return each_lane([&](int) { return x; }); }
inline Vec load(const float* from) { return each_lane([&](int i) { return from[i]; }); }
inline void store(float* to, Vec v) { std::memcpy(to, v.lane, sizeof v.lane); }
inline Vec magnitude(Vec v) { return each_lane([&](int i) { return __builtin_fabsf(v.lane[i]); }); }

// a * b + c, rounded once. Inlining these calls makes the build slow and gains nothing.
__attribute__((noinline)) Vec fma(const Vec& a, const Vec& b, const Vec& c) {
  return each_lane([&](int i) { return __builtin_fmaf(a.lane[i], b.lane[i], c.lane[i]); });
}

inline void add_product(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
inline Vec fma_from_memory(Vec a, Vec b, const Vec* c) { return fma(a, b, *c); }

inline Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return each_lane([&](int i) { return a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i]; });
}

inline Vec larger(Vec a, Vec b) { return if_less(b, a, a, b); }

inline bool any_less(Vec a, Vec b) {
  bool any = false;
  for (int i = 0; i < kLanes; ++i) any |= a.lane[i] < b.lane[i];
  return any;
}

inline Vec low_bits_to_exponent(Vec v) {
  return each_lane([&](int i) { return same_bits<float>(same_bits<uint32_t>(v.lane[i]) << 23); });
}

inline Vec load_float16(const std::byte* from) {
  uint16_t halves[kLanes];
  std::memcpy(halves, from, sizeof halves);
  return each_lane([&](int i) {
    uint32_t bits = uint32_t(halves[i] & 0x7fff) << 13;
    // Multiplying moves the exponent's bias, and normalises subnormal halves.
    float size = bits >= 0x0f800000 ? same_bits<float>(bits | 0x7f800000)
                                    : same_bits<float>(bits) * 0x1p112f;
    return halves[i] & 0x8000 ? -size : size;
  });
}

// One of each word's two.
inline Vec load_bfloat16(const std::byte* from, bool upper) {
  uint32_t pairs[kLanes];
  std::memcpy(pairs, from, sizeof pairs);
  return each_lane(
      [&](int i) { return same_bits<float>(upper ? pairs[i] & 0xffff0000 : pairs[i] << 16); });
}

// Four columns, from `first` on, of eight rows.
inline void load_columns(const float* const* rows, int first, Vec* columns) {
  for (int c = 0; c < 4; ++c) columns[c] = each_lane([&](int i) { return rows[i][first + c]; });
}

// Four bytes for each lane.
struct Words {
  uint32_t lane[kLanes];
};

inline Words operator&(Words a, Words b) {
  return each_lane<Words>([&](int i) { return a.lane[i] & b.lane[i]; });
}

inline Words operator|(Words a, Words b) {
  return each_lane<Words>([&](int i) { return a.lane[i] | b.lane[i]; });
}

inline Vec floats_of(Words bits) { return same_bits<Vec>(bits); }

inline Words each_word(uint32_t word) {
  return each_lane<Words>([&](int) { return word; });
}

inline Words each_byte(int byte) { return each_word(byte * 0x01010101u); }

inline Words load_words(const std::byte* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

// Of each word, and to the right if `bits` is negative.
inline Words shift_left(Words words, int bits) {
  return each_lane<Words>([&](int i) {
    return bits < 0 ? words.lane[i] >> -bits : words.lane[i] << bits;
  });
}

// Sixteen bytes, for `look_up`.
inline Words load_table(const int8_t* from) {
  Words table{};
  std::memcpy(&table, from, 16);
  return table;
}

// Replaces each byte, which must be below 16.
inline Words look_up(const Words& table, Words indices) {
  auto* bytes = reinterpret_cast<uint8_t*>(&indices);
  const auto* levels = reinterpret_cast<const uint8_t*>(&table);
  for (size_t i = 0; i < sizeof indices; ++i) bytes[i] = levels[bytes[i]];
  return indices;
}

// Stops the compiler from computing these again in another way, which takes more instructions.
inline void keep(Words&) {}

// A signed byte, times 2^24.
inline Vec top_byte_as_float(Words words, int byte) {
  return each_lane([&](int i) { return float(int32_t(words.lane[i] >> 8 * byte << 24)); });
}

inline Vec load_bytes(const std::byte* from) {
  return each_lane([&](int i) { return float(uint8_t(from[i])); });
}
