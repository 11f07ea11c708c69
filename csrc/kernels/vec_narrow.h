// Included by vec.h, inside its namespace: what the builds with eight lanes have in common.

LOGITD_INLINE Vec load_some(const float* from, int count, float filler) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : filler;
  return load(lanes);
}

LOGITD_INLINE void store_some(float* to, int count, Vec v) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  for (int i = 0; i < count; ++i) to[i] = lanes[i];
}

// Every lane is multiplied by one float from memory.
LOGITD_INLINE void add_product(Vec& sum, const float* a, Vec b) { add_product(sum, splat(*a), b); }

// Only AVX-512 has an instruction for it.
template <class Lanes>
void add_pairs(Lanes& sum, Lanes a, Lanes b);

// A sum along a row, in `kSumLanes` lanes. `count` is that of `for_vectors`: a wider build needs
// it to add no more of the filler than this one does.
struct Sum {
  Vec lanes = splat(0);

  LOGITD_INLINE void add(Vec terms, int /* count */) { lanes = lanes + terms; }
  LOGITD_INLINE void add_product(Vec a, Vec b, int /* count */) { lanes = fma(a, b, lanes); }
  LOGITD_INLINE void write(float* to) const { store(to, lanes); }
};
