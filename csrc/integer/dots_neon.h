// Included by dots.h, inside its namespace. dots_portable.h says what each operation means.

// Both operands of Arm's products are signed, which small bytes also are.
constexpr int kByteBias = 0;
constexpr bool kSumsInHalves = false, kOffsetsSums = true;

constexpr int tile_rows(Dot kind) { return kind == Dot::Halves ? kTileRows : kTileRows - 1; }

LOGITD_INLINE Words operator^(Words a, Words b) { return {a.lo ^ b.lo, a.hi ^ b.hi}; }

LOGITD_INLINE Words bits_of(Vec v) {
  return {vreinterpretq_u8_f32(v.lo), vreinterpretq_u8_f32(v.hi)};
}

LOGITD_INLINE void store_words(void* to, Words words) {
  vst1q_u8(static_cast<uint8_t*>(to), words.lo);
  vst1q_u8(static_cast<uint8_t*>(to) + 16, words.hi);
}

LOGITD_INLINE Words bytes_as_halves(Words words, bool upper) {
  const auto widen = [upper](uint8x16_t bytes) {
    const uint16x8_t halves = vreinterpretq_u16_u8(bytes);
    return vreinterpretq_u8_u16(upper ? halves >> 8 : halves & 0xff);
  };
  return {widen(words.lo), widen(words.hi)};
}

LOGITD_INLINE Words join_halves(Vec first, Vec second, bool upper) {
  const auto join = [upper](float32x4_t x, float32x4_t y) {
    const uint16x8_t a = vreinterpretq_u16_f32(x), b = vreinterpretq_u16_f32(y);
    return vreinterpretq_u8_u16(upper ? vtrn2q_u16(a, b) : vtrn1q_u16(a, b));
  };
  return {join(first.lo, second.lo), join(first.hi, second.hi)};
}

template <Dot Kind>
struct Held {
  Held() = default;
  LOGITD_INLINE explicit Held(Words weights) : weights(weights) {}

  LOGITD_INLINE void add_dot(Words& sums, Words inputs) const {
    add_dot(sums.lo, vreinterpretq_s8_u8(weights.lo), vreinterpretq_s8_u8(inputs.lo));
    add_dot(sums.hi, vreinterpretq_s8_u8(weights.hi), vreinterpretq_s8_u8(inputs.lo));
  }

  LOGITD_INLINE static void add_dot(uint8x16_t& bits, int8x16_t w, int8x16_t x) {
    const int32x4_t sums = vreinterpretq_s32_u8(bits);
#ifdef LOGITD_DOTS
    bits = vreinterpretq_u8_s32(vdotq_s32(sums, w, x));
#else
    const int16x8_t low = vmull_s8(vget_low_s8(w), vget_low_s8(x));
    bits = vreinterpretq_u8_s32(vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(w, x))));
#endif
  }

  Words weights;
};

// No instruction adds pairs, so the even and the odd halves are multiplied apart.
template <>
struct Held<Dot::Halves> {
  Held() = default;
  LOGITD_INLINE explicit Held(Words weights)
      : even(vuzp1q_s16(vreinterpretq_s16_u8(weights.lo), vreinterpretq_s16_u8(weights.hi))),
        odd(vuzp2q_s16(vreinterpretq_s16_u8(weights.lo), vreinterpretq_s16_u8(weights.hi))) {}

  LOGITD_INLINE void add_dot(Words& sums, Words inputs) const {
    const int16x8_t x = vreinterpretq_s16_u8(inputs.lo);
    int32x4_t lo = vreinterpretq_s32_u8(sums.lo), hi = vreinterpretq_s32_u8(sums.hi);
    lo = vmlal_laneq_s16(lo, vget_low_s16(even), x, 0);
    hi = vmlal_high_laneq_s16(hi, even, x, 0);
    lo = vmlal_laneq_s16(lo, vget_low_s16(odd), x, 1);
    hi = vmlal_high_laneq_s16(hi, odd, x, 1);
    sums = {vreinterpretq_u8_s32(lo), vreinterpretq_u8_s32(hi)};
  }

  int16x8_t even, odd;
};

template <Dot Kind>
LOGITD_INLINE Vec sums_as_floats(Words sums) {
  return {vcvtq_f32_s32(vreinterpretq_s32_u8(sums.lo)),
          vcvtq_f32_s32(vreinterpretq_s32_u8(sums.hi))};
}
