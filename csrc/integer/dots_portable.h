// Included by dots.h, inside its namespace. This is the definition that the other builds match.

constexpr int kByteBias = 128;
// Whether small bytes are summed in halves of a word: the even inputs, and the odd ones.
constexpr bool kSumsInHalves = false;
// Whether it pays to spare a multiplication by `has_offsets`.
constexpr bool kOffsetsSums = false;

constexpr int tile_rows(Dot) { return kTileRows; }

inline Words operator^(Words a, Words b) {
  return each_lane<Words>([&](int i) { return a.lane[i] ^ b.lane[i]; });
}

inline void store_words(void* to, Words words) { std::memcpy(to, &words, sizeof words); }

// The lower or the upper byte of each half.
inline Words bytes_as_halves(Words words, bool upper) {
  return each_lane<Words>([&](int i) { return words.lane[i] >> 8 * upper & 0x00ff00ff; });
}

inline Words bits_of(Vec v) { return same_bits<Words>(v); }

// The lower or the upper sixteen bits of each float, side by side.
inline Words join_halves(Vec first, Vec second, bool upper) {
  const Words a = bits_of(first), b = bits_of(second);
  return each_lane<Words>([&](int i) {
    return (a.lane[i] >> 16 * upper & 0xffff) | b.lane[i] >> 16 * upper << 16;
  });
}

// A vector of weights, in the form that the instructions want.
template <Dot Kind>
struct Held {
  Held() = default;
  explicit Held(Words weights) : weights(weights) {}

  __attribute__((noinline)) void add_dot(Words& sums, const Words& inputs) const {
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t w = weights.lane[i], x = inputs.lane[i];
      for (int at = 0; at < 32; at += Kind == Dot::Halves ? 16 : 8) {
        sums.lane[i] += Kind == Dot::Halves ? int16_t(w >> at) * int16_t(x >> at)
                                            : uint8_t(w >> at) * int8_t(x >> at);
      }
    }
  }

  Words weights;
};

// Rounded to nearest.
template <Dot Kind>
inline Vec sums_as_floats(Words sums) {
  return each_lane([&](int i) { return float(int32_t(sums.lane[i])); });
}
