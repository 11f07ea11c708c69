// Compiled once for each instruction set; see CMakeLists.txt.
#include "attend.h"
#include "multiply_rounded.h"
#include "recur.h"

namespace logitd {
namespace {

float total(Vec v) {
  Sum sum;
  sum.add(v, kLanes);
  return sum_lanes(sum);
}

float burn(int64_t rounds) {
  constexpr int kChains = 12, kTurns = kBurnFlopsPerRound / (2 * kLanes * kChains);
  Vec sums[kChains];
  const Vec factor = splat(1 / float(rounds + 1));
  LOGITD_UNROLL
  for (int i = 0; i < kChains; ++i) sums[i] = splat(float(i));
  for (int64_t turn = 0; turn < rounds * kTurns; ++turn) {
    LOGITD_UNROLL
    for (int i = 0; i < kChains; ++i) sums[i] = fma(factor, factor, sums[i]);
  }
  LOGITD_UNROLL
  for (int i = 1; i < kChains; ++i) sums[0] = sums[0] + sums[i];
  return total(sums[0]);
}

// Reads several parts at once, as one stream does not saturate a core's share of memory.
float stream(const float* x, size_t n) {
  constexpr int kParts = 4;
  const size_t part = n / kParts;
  Vec sums[kParts] = {};
  for (size_t i = 0; i + 2 * kLanes <= part; i += 2 * kLanes) {
    LOGITD_UNROLL
    for (int p = 0; p < kParts; ++p) {
      sums[p] = sums[p] + (load(x + p * part + i) + load(x + p * part + i + kLanes));
    }
  }
  return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <Maker Of = Maker::Any>
constexpr Kernels table(const char* name) {
  return {name, kTileRows, kTilePanels, panels_abreast, multiply<Of>, multiply_rounded<Of>,
          prepare_row<Of>, Of == Maker::Amd, widen_row,
          score_keys, softmax, mix_values,
          normalise, activate, clamped_swiglu, scale, soft_cap, add_products, delta_step, maximum,
          exponentials, divergence, moments, subtract, find_above, burn, stream};
}

}  // namespace

#if defined(LOGITD_BUILD_AVX512)
extern const Kernels kAvx512Kernels = table("avx512");
extern const Kernels kAvx512Bf16Kernels = table<Maker::Amd>("avx512");
#elif defined(LOGITD_BUILD_AVX2)
extern const Kernels kAvx2Kernels = table("avx2");
#elif defined(LOGITD_BUILD_NEON)
extern const Kernels kNeonKernels = table("neon");
#else
extern const Kernels kPortableKernels = table("portable");
#endif

}  // namespace logitd
