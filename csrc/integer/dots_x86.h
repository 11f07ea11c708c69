// Included by dots.h, inside its namespace. dots_portable.h says what each operation means.

#ifdef LOGITD_BUILD_AVX512
#define LOGITD_MM(name) _mm512_##name
#define LOGITD_VNNI(name) name " %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs)

LOGITD_INLINE Words bits_of(Vec v) { return _mm512_castps_si512(v); }

LOGITD_INLINE Words load_table(const int8_t* from) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

LOGITD_INLINE Words look_up(Words table, Words indices) {
  return _mm512_shuffle_epi8(table, indices);
}
#else
#define LOGITD_MM(name) _mm256_##name
#define LOGITD_VNNI(name) "%{vex%} " name " %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs)

LOGITD_INLINE Words bits_of(Vec v) { return _mm256_castps_si256(v); }
#endif

LOGITD_INLINE void store_words(void* to, Words words) { std::memcpy(to, &words, sizeof words); }

LOGITD_INLINE Words bytes_as_halves(Words words, bool upper) {
  return upper ? LOGITD_MM(srli_epi16)(words, 8) : words & LOGITD_MM(set1_epi16)(0xff);
}

LOGITD_INLINE Words join_halves(Vec first, Vec second, bool upper) {
  const Words a = bits_of(first), b = bits_of(second);
  if (upper) return shift_left(a, -16) | (b & LOGITD_MM(set1_epi32)(~0xffff));
  return (a & LOGITD_MM(set1_epi32)(0xffff)) | shift_left(b, 16);
}

#ifdef LOGITD_DOTS
constexpr int kByteBias = 128;
constexpr bool kSumsInHalves = false, kOffsetsSums = true;

constexpr int tile_rows(Dot) { return kTileRows; }

template <Dot Kind>
struct Held {
  Held() = default;
  LOGITD_INLINE explicit Held(Words weights) : weights(weights) {}

  // In assembly for the reason that vec_avx2.h gives.
  LOGITD_INLINE void add_dot(Words& sums, Words inputs) const {
#ifdef LOGITD_EMULATED
    emulated::add_dots(Kind == Dot::Halves, sums, weights, inputs);
#else
    if constexpr (Kind == Dot::Halves) asm volatile(LOGITD_VNNI("vpdpwssd"));
    else asm volatile(LOGITD_VNNI("vpdpbusd"));
#endif
  }

  Words weights;
};
#else
// `vpmaddubsw` saturates, unless whole bytes are signed and lend their signs to the inputs.
constexpr int kByteBias = 0;
// A group's small bytes, without their bias, sum to at most 32,512 in each half.
constexpr bool kSumsInHalves = true, kOffsetsSums = false;

constexpr int tile_rows(Dot kind) { return kind == Dot::Bytes ? 4 : kTileRows; }

LOGITD_INLINE Words add_halves(Words words) {
  return _mm256_madd_epi16(words, _mm256_set1_epi16(1));
}

template <Dot Kind>
struct Held {
  Held() = default;
  LOGITD_INLINE explicit Held(Words weights) : weights(weights), sizes(_mm256_abs_epi8(weights)) {}

  LOGITD_INLINE void add_dot(Words& sums, Words inputs) const {
    if constexpr (Kind == Dot::Halves) {
      sums = _mm256_add_epi32(sums, _mm256_madd_epi16(weights, inputs));
    } else if constexpr (Kind == Dot::SmallBytes) {
      sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs));
    } else {
      const Words pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(inputs, weights));
      sums = _mm256_add_epi32(sums, add_halves(pairs));
    }
    keep(sums);
  }

  Words weights, sizes;
};
#endif

template <Dot Kind>
LOGITD_INLINE Vec sums_as_floats(Words sums) {
#ifndef LOGITD_DOTS
  if constexpr (Kind == Dot::SmallBytes) sums = add_halves(sums);
#endif
  return LOGITD_MM(cvtepi32_ps)(sums);
}
