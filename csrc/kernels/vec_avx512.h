// Included by vec.h, inside its namespace. vec_portable.h and vec_narrow.h say what each operation
// means. It needs AVX-512 F, BW, DQ and VL. No load or store assumes alignment.

using Vec = __m512;
using Words = __m512i;

LOGITD_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
LOGITD_INLINE Vec load(const float* from) { return _mm512_loadu_ps(from); }
LOGITD_INLINE void store(float* to, Vec v) { _mm512_storeu_ps(to, v); }
LOGITD_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LOGITD_INLINE Vec larger(Vec a, Vec b) { return _mm512_max_ps(a, b); }
LOGITD_INLINE Vec magnitude(Vec v) { return _mm512_andnot_ps(splat(-0.0f), v); }

#ifdef LOGITD_EMULATED
LOGITD_INLINE Vec fma_from_memory(Vec a, Vec b, const Vec* c) { return fma(a, b, *c); }
LOGITD_INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = fma(a, b, sum); }
LOGITD_INLINE void add_product(Vec& sum, const float* a, Vec b) { add_product(sum, splat(*a), b); }
LOGITD_INLINE void add_pairs(Vec& sum, Vec a, Vec b) { sum = emulated::vdpbf16ps(sum, a, b); }
LOGITD_INLINE void add_pairs(Vec& sum, const float* a, Vec b) { add_pairs(sum, splat(*a), b); }
LOGITD_INLINE void keep(Words&) {}
#else
// In assembly for the reason that vec_avx2.h gives.
LOGITD_INLINE void add_product(Vec& sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// A broadcast of its own would cost Zen 4 about as much as the multiplication.
LOGITD_INLINE void add_product(Vec& sum, const float* a, Vec b) {
  asm volatile("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(*a));
}

LOGITD_INLINE Vec fma_from_memory(Vec a, Vec b, const Vec* c) {
  asm volatile("vfmadd213ps %2, %1, %0" : "+v"(a) : "v"(b), "vm"(*c));
  return a;
}

// Each lane of `a` and `b` is two bfloat16s. As the compiler is not told that the processor has
// AVX-512 BF16, this is the only place where that can be used.
LOGITD_INLINE void add_pairs(Vec& sum, Vec a, Vec b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

LOGITD_INLINE void add_pairs(Vec& sum, const float* a, Vec b) {
  asm volatile("vdpbf16ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(b), "m"(*a));
}

LOGITD_INLINE void keep(Words& words) { asm volatile("" : "+v"(words)); }
#endif

LOGITD_INLINE __mmask16 first_lanes(int count) { return __mmask16((1u << count) - 1); }

LOGITD_INLINE Vec load_some(const float* from, int count, float filler) {
  if (count >= kLanes) return load(from);
  return _mm512_mask_loadu_ps(splat(filler), first_lanes(count), from);
}

LOGITD_INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}

struct Sum {
  __m256 lanes = _mm256_setzero_ps();

  LOGITD_INLINE void add(Vec terms, int count) {
    lanes = lanes + low(terms);
    if (count > kSumLanes) lanes = lanes + high(terms);
  }
  LOGITD_INLINE void add_product(Vec a, Vec b, int count) {
    lanes = _mm256_fmadd_ps(low(a), low(b), lanes);
    if (count > kSumLanes) lanes = _mm256_fmadd_ps(high(a), high(b), lanes);
  }
  LOGITD_INLINE void write(float* to) const { _mm256_storeu_ps(to, lanes); }

  LOGITD_INLINE static __m256 low(Vec v) { return _mm512_castps512_ps256(v); }
  LOGITD_INLINE static __m256 high(Vec v) {
    return _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(v), 1));
  }
};

LOGITD_INLINE Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return _mm512_mask_blend_ps(_mm512_cmp_ps_mask(a, b, _CMP_LT_OQ), otherwise, then);
}

LOGITD_INLINE bool any_less(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ) != 0; }

LOGITD_INLINE Vec low_bits_to_exponent(Vec v) {
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(v), 23));
}

LOGITD_INLINE __m256i load_half(const std::byte* from) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
}

LOGITD_INLINE Vec load_float16(const std::byte* from) { return _mm512_cvtph_ps(load_half(from)); }

LOGITD_INLINE Vec load_bfloat16(const std::byte* from, bool upper) {
  const Words pairs = _mm512_loadu_si512(from);
  return _mm512_castsi512_ps(upper ? pairs & _mm512_set1_epi32(int(0xffff0000))
                                   : _mm512_slli_epi32(pairs, 16));
}

// Each lane holds the bits of both. The floats must fit bfloat16.
LOGITD_INLINE Vec bfloat16_pairs(Vec low, Vec high) {
  const Words lower = _mm512_srli_epi32(_mm512_castps_si512(low), 16);
  return _mm512_castsi512_ps(_mm512_castps_si512(high) | lower);
}

LOGITD_INLINE void load_columns(const float* const* rows, int first, Vec* columns) {
  Vec four[4];
  LOGITD_UNROLL
  for (int i = 0; i < 4; ++i) {
    four[i] = _mm512_broadcast_f32x4(_mm_loadu_ps(rows[i] + first));
    four[i] = _mm512_insertf32x4(four[i], _mm_loadu_ps(rows[i + 4] + first), 1);
    four[i] = _mm512_insertf32x4(four[i], _mm_loadu_ps(rows[i + 8] + first), 2);
    four[i] = _mm512_insertf32x4(four[i], _mm_loadu_ps(rows[i + 12] + first), 3);
  }
  const Vec low = _mm512_unpacklo_ps(four[0], four[2]), high = _mm512_unpackhi_ps(four[0], four[2]);
  const Vec odd_low = _mm512_unpacklo_ps(four[1], four[3]);
  const Vec odd_high = _mm512_unpackhi_ps(four[1], four[3]);
  columns[0] = _mm512_unpacklo_ps(low, odd_low);
  columns[1] = _mm512_unpackhi_ps(low, odd_low);
  columns[2] = _mm512_unpacklo_ps(high, odd_high);
  columns[3] = _mm512_unpackhi_ps(high, odd_high);
}

LOGITD_INLINE Vec floats_of(Words bits) { return _mm512_castsi512_ps(bits); }
LOGITD_INLINE Words each_word(uint32_t word) { return _mm512_set1_epi32(int(word)); }
LOGITD_INLINE Words each_byte(int byte) { return _mm512_set1_epi8(char(byte)); }
LOGITD_INLINE Words load_words(const std::byte* from) { return _mm512_loadu_si512(from); }

LOGITD_INLINE Words shift_left(Words words, int bits) {
  if (bits == 0) return words;
  return bits < 0 ? _mm512_srli_epi32(words, -bits) : _mm512_slli_epi32(words, bits);
}

// Each lane takes the lane of the table that its lowest four bits name.
LOGITD_INLINE Vec permute(Vec table, Words indices) {
  return _mm512_permutexvar_ps(indices, table);
}

// The same for floats that fit bfloat16, by the bits from the 16th on.
LOGITD_INLINE Vec permute_by_upper_halves(Words table, Words indices) {
  return _mm512_castsi512_ps(_mm512_maskz_permutexvar_epi16(0xaaaaaaaa, indices, table));
}

// Makes the table for that.
LOGITD_INLINE Words upper_halves_twice(Vec table) {
  constexpr int a = 0x00030001, step = 0x00040004;
  const __m256i odd = _mm256_setr_epi32(a, a + step, a + 2 * step, a + 3 * step, a + 4 * step,
                                        a + 5 * step, a + 6 * step, a + 7 * step);
  return _mm512_permutexvar_epi16(_mm512_broadcast_i64x4(odd), _mm512_castps_si512(table));
}

LOGITD_INLINE Vec top_byte_as_float(Words words, int byte) {
  if (byte == 0) return _mm512_cvtepi32_ps(_mm512_slli_epi32(words, 24));
  if (byte == 3) return _mm512_cvtepi32_ps(words & _mm512_set1_epi32(int(0xff000000)));
  const int a = byte << 24 | 0x808080, step = 4 << 24;  // negative bytes select zero
  const Words bytes = _mm512_set4_epi32(a + 3 * step, a + 2 * step, a + step, a);
  return _mm512_cvtepi32_ps(_mm512_shuffle_epi8(words, bytes));
}

// Each as `top_byte_as_float` would give it.
LOGITD_INLINE Vec load_levels(const int8_t* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return top_byte_as_float(_mm512_cvtepu8_epi32(bytes), 0);
}

// Replaces each half of a word, by its lowest five bits, or six.
template <int Bits>
LOGITD_INLINE Vec look_up_halves(const uint16_t (&table)[64], Words indices) {
  const Words low = _mm512_loadu_si512(table), high = _mm512_loadu_si512(table + 32);
  return _mm512_castsi512_ps(Bits <= 5 ? _mm512_permutexvar_epi16(indices, low)
                                       : _mm512_permutex2var_epi16(low, indices, high));
}

LOGITD_INLINE Vec load_bytes(const std::byte* from) {
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(bytes));
}
