// Included by vec.h, inside its namespace. vec_portable.h says what each operation means.

struct Vec {
  float32x4_t lo, hi;
};

LOGITD_INLINE Vec operator+(Vec a, Vec b) { return {a.lo + b.lo, a.hi + b.hi}; }
LOGITD_INLINE Vec operator-(Vec a, Vec b) { return {a.lo - b.lo, a.hi - b.hi}; }
LOGITD_INLINE Vec operator*(Vec a, Vec b) { return {a.lo * b.lo, a.hi * b.hi}; }
LOGITD_INLINE Vec operator/(Vec a, Vec b) { return {a.lo / b.lo, a.hi / b.hi}; }

LOGITD_INLINE Vec splat(float x) { return {vdupq_n_f32(x), vdupq_n_f32(x)}; }
LOGITD_INLINE Vec load(const float* from) { return {vld1q_f32(from), vld1q_f32(from + 4)}; }
LOGITD_INLINE Vec magnitude(Vec v) { return {vabsq_f32(v.lo), vabsq_f32(v.hi)}; }

LOGITD_INLINE void store(float* to, Vec v) {
  vst1q_f32(to, v.lo);
  vst1q_f32(to + 4, v.hi);
}

LOGITD_INLINE Vec fma(Vec a, Vec b, Vec c) {
  return {vfmaq_f32(c.lo, a.lo, b.lo), vfmaq_f32(c.hi, a.hi, b.hi)};
}

LOGITD_INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
LOGITD_INLINE Vec fma_from_memory(Vec a, Vec b, const Vec* c) { return fma(a, b, *c); }

LOGITD_INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return {vbslq_f32(vcltq_f32(a.lo, b.lo), then.lo, otherwise.lo),
          vbslq_f32(vcltq_f32(a.hi, b.hi), then.hi, otherwise.hi)};
}

LOGITD_INLINE Vec larger(Vec a, Vec b) { return if_less(b, a, a, b); }

LOGITD_INLINE bool any_less(Vec a, Vec b) {
  return vmaxvq_u32(vorrq_u32(vcltq_f32(a.lo, b.lo), vcltq_f32(a.hi, b.hi))) != 0;
}

LOGITD_INLINE Vec low_bits_to_exponent(Vec v) {
  return {vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.lo), 23)),
          vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(v.hi), 23))};
}

LOGITD_INLINE Vec load_float16(const std::byte* from) {
  float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(reinterpret_cast<const uint16_t*>(from)));
  return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
}

LOGITD_INLINE Vec load_bfloat16(const std::byte* from, bool upper) {
  const auto widen = [upper](uint32x4_t pairs) {
    return vreinterpretq_f32_u32(upper ? pairs & 0xffff0000 : pairs << 16);
  };
  const uint32_t* words = reinterpret_cast<const uint32_t*>(from);
  return {widen(vld1q_u32(words)), widen(vld1q_u32(words + 4))};
}

LOGITD_INLINE float32x4x4_t transpose_four(const float* const* rows, int first) {
  float32x4x2_t even = vzipq_f32(vld1q_f32(rows[0] + first), vld1q_f32(rows[2] + first));
  float32x4x2_t odd = vzipq_f32(vld1q_f32(rows[1] + first), vld1q_f32(rows[3] + first));
  float32x4x2_t a = vzipq_f32(even.val[0], odd.val[0]), b = vzipq_f32(even.val[1], odd.val[1]);
  return {{a.val[0], a.val[1], b.val[0], b.val[1]}};
}

LOGITD_INLINE void load_columns(const float* const* rows, int first, Vec* columns) {
  float32x4x4_t lo = transpose_four(rows, first), hi = transpose_four(rows + 4, first);
  LOGITD_UNROLL
  for (int i = 0; i < 4; ++i) columns[i] = {lo.val[i], hi.val[i]};
}

struct Words {
  uint8x16_t lo, hi;
};

LOGITD_INLINE Words operator&(Words a, Words b) { return {a.lo & b.lo, a.hi & b.hi}; }
LOGITD_INLINE Words operator|(Words a, Words b) { return {a.lo | b.lo, a.hi | b.hi}; }
LOGITD_INLINE Vec floats_of(Words bits) {
  return {vreinterpretq_f32_u8(bits.lo), vreinterpretq_f32_u8(bits.hi)};
}

LOGITD_INLINE Words each_word(uint32_t word) {
  const uint8x16_t bytes = vreinterpretq_u8_u32(vdupq_n_u32(word));
  return {bytes, bytes};
}

LOGITD_INLINE Words each_byte(int byte) { return {vdupq_n_u8(byte), vdupq_n_u8(byte)}; }
LOGITD_INLINE void keep(Words&) {}

LOGITD_INLINE Words load_table(const int8_t* from) {
  const uint8x16_t table = vreinterpretq_u8_s8(vld1q_s8(from));
  return {table, table};
}

LOGITD_INLINE Words load_words(const std::byte* from) {
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(from);
  return {vld1q_u8(bytes), vld1q_u8(bytes + 16)};
}

LOGITD_INLINE Words shift_left(Words words, int bits) {
  const auto shift = [bits](uint8x16_t bytes) {
    const uint32x4_t each = vreinterpretq_u32_u8(bytes);
    return vreinterpretq_u8_u32(bits < 0 ? each >> -bits : each << bits);
  };
  return {shift(words.lo), shift(words.hi)};
}

LOGITD_INLINE Words look_up(Words table, Words indices) {
  return {vqtbl1q_u8(table.lo, indices.lo), vqtbl1q_u8(table.hi, indices.hi)};
}

LOGITD_INLINE Vec top_byte_as_float(Words words, int byte) {
  // Indices past the table select zero.
  const uint32x4_t bytes = (uint32x4_t{0, 4, 8, 12} + uint32_t(byte)) << 24 | 0xffffff;
  const Words found = look_up(words, {vreinterpretq_u8_u32(bytes), vreinterpretq_u8_u32(bytes)});
  return {vcvtq_f32_s32(vreinterpretq_s32_u8(found.lo)),
          vcvtq_f32_s32(vreinterpretq_s32_u8(found.hi))};
}

LOGITD_INLINE Vec load_bytes(const std::byte* from) {
  const uint16x8_t wide = vmovl_u8(vld1_u8(reinterpret_cast<const uint8_t*>(from)));
  return {vcvtq_f32_u32(vmovl_u16(vget_low_u16(wide))), vcvtq_f32_u32(vmovl_high_u16(wide))};
}
