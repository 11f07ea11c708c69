// Included by vec.h, inside its namespace. vec_portable.h says what each operation means.

using Vec = __m256;

LOGITD_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
LOGITD_INLINE Vec load(const float* from) { return _mm256_loadu_ps(from); }
LOGITD_INLINE void store(float* to, Vec v) { _mm256_storeu_ps(to, v); }
LOGITD_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LOGITD_INLINE Vec larger(Vec a, Vec b) { return _mm256_max_ps(a, b); }
LOGITD_INLINE Vec magnitude(Vec v) { return _mm256_andnot_ps(splat(-0.0f), v); }

// Given the intrinsic, GCC interleaves a tile's steps, spills, and loses a third of the speed.
LOGITD_INLINE void add_product(Vec& sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

LOGITD_INLINE Vec fma_from_memory(Vec a, Vec b, const Vec* c) {
  asm volatile("vfmadd213ps %2, %1, %0" : "+x"(a) : "x"(b), "m"(*c));
  return a;
}

LOGITD_INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return _mm256_blendv_ps(otherwise, then, _mm256_cmp_ps(a, b, _CMP_LT_OQ));
}

LOGITD_INLINE bool any_less(Vec a, Vec b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_LT_OQ)) != 0;
}

LOGITD_INLINE Vec low_bits_to_exponent(Vec v) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(v), 23));
}

LOGITD_INLINE Vec load_float16(const std::byte* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

LOGITD_INLINE Vec load_bfloat16(const std::byte* from, bool upper) {
  const __m256i pairs = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  return _mm256_castsi256_ps(upper ? pairs & _mm256_set1_epi32(int(0xffff0000))
                                   : _mm256_slli_epi32(pairs, 16));
}

LOGITD_INLINE void load_columns(const float* const* rows, int first, Vec* columns) {
  Vec pair[4];
  LOGITD_UNROLL
  for (int i = 0; i < 4; ++i) pair[i] = _mm256_loadu2_m128(rows[i + 4] + first, rows[i] + first);
  Vec a = _mm256_shuffle_ps(pair[0], pair[1], 0x44), b = _mm256_shuffle_ps(pair[2], pair[3], 0x44);
  Vec c = _mm256_shuffle_ps(pair[0], pair[1], 0xee), d = _mm256_shuffle_ps(pair[2], pair[3], 0xee);
  columns[0] = _mm256_shuffle_ps(a, b, 0x88);
  columns[1] = _mm256_shuffle_ps(a, b, 0xdd);
  columns[2] = _mm256_shuffle_ps(c, d, 0x88);
  columns[3] = _mm256_shuffle_ps(c, d, 0xdd);
}

using Words = __m256i;

LOGITD_INLINE Vec floats_of(Words bits) { return _mm256_castsi256_ps(bits); }
LOGITD_INLINE Words each_word(uint32_t word) { return _mm256_set1_epi32(int(word)); }
LOGITD_INLINE Words each_byte(int byte) { return _mm256_set1_epi8(char(byte)); }

LOGITD_INLINE Words load_words(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

LOGITD_INLINE Words shift_left(Words words, int bits) {
  return bits < 0 ? _mm256_srli_epi32(words, -bits) : _mm256_slli_epi32(words, bits);
}

LOGITD_INLINE Words load_table(const int8_t* from) {
  return _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

LOGITD_INLINE Words look_up(Words table, Words indices) {
  return _mm256_shuffle_epi8(table, indices);
}

LOGITD_INLINE void keep(Words& words) { asm volatile("" : "+x"(words)); }

LOGITD_INLINE Vec top_byte_as_float(Words words, int byte) {
  if (byte == 0) return _mm256_cvtepi32_ps(_mm256_slli_epi32(words, 24));
  if (byte == 3) return _mm256_cvtepi32_ps(words & _mm256_set1_epi32(int(0xff000000)));
  const int a = byte << 24 | 0x808080, step = 4 << 24;  // negative bytes select zero
  const int b = a + step, c = b + step, d = c + step;
  return _mm256_cvtepi32_ps(look_up(words, _mm256_setr_epi32(a, b, c, d, a, b, c, d)));
}

LOGITD_INLINE Vec load_bytes(const std::byte* from) {
  const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(bytes));
}
