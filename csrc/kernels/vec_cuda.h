// Included by vec.h, inside its namespace. On a GPU a thread holds one lane, and eight neighbouring
// threads make a vector. So they call a row's function together, with the same arguments.

struct Vec {
  float lane;
};

inline int own_lane() { return threadIdx.x % kLanes; }

inline Vec operator+(Vec a, Vec b) { return {a.lane + b.lane}; }
inline Vec operator-(Vec a, Vec b) { return {a.lane - b.lane}; }
inline Vec operator*(Vec a, Vec b) { return {a.lane * b.lane}; }
inline Vec operator/(Vec a, Vec b) { return {a.lane / b.lane}; }

inline Vec splat(float x) { return {x}; }
inline Vec magnitude(Vec v) { return {fabsf(v.lane)}; }
inline Vec fma(Vec a, Vec b, Vec c) { return {fmaf(a.lane, b.lane, c.lane)}; }
inline Vec if_less(Vec a, Vec b, Vec then, Vec otherwise) {
  return {a.lane < b.lane ? then.lane : otherwise.lane};
}
inline Vec larger(Vec a, Vec b) { return if_less(b, a, a, b); }
inline Vec low_bits_to_exponent(Vec v) { return {__uint_as_float(__float_as_uint(v.lane) << 23)}; }

inline Vec load_some(const float* from, int count, float filler) {
  return {own_lane() < count ? from[own_lane()] : filler};
}

inline void store_some(float* to, int count, Vec v) {
  if (own_lane() < count) to[own_lane()] = v.lane;
}

struct Sum {
  Vec lanes = splat(0);

  void add(Vec terms, int /* count */) { lanes = lanes + terms; }
  void add_product(Vec a, Vec b, int /* count */) { lanes = fma(a, b, lanes); }
  // Every thread gets all of the lanes.
  void write(float* to) const {
    const int first = threadIdx.x % 32 - own_lane();
    LOGITD_UNROLL
    for (int i = 0; i < kLanes; ++i) to[i] = __shfl_sync(0xffu << first, lanes.lane, first + i);
  }
};
