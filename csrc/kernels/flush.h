// What `vdpbf16ps` does with denormals, for the builds that use fused multiply-adds in its place.
#pragma once

#include "vec.h"

namespace logitd {
namespace {

// sum + a * b for two bfloat16s. Denormal operands count as zero. So does a result that is below
// the least normal float after it is rounded to 24 bits. This is the definition.
LOGITD_INLINE float add_flushed_product(float sum, float a, float b) {
  const auto normal = [](float x) { return __builtin_fabsf(x) < 0x1p-126f ? x * 0 : x; };
  // The product is exact, and a double is wide enough that rounding a sum twice does no harm.
  const double result = double(normal(a)) * normal(b) + sum;
  return float(__builtin_fabs(result) < 0x1.ffffffp-127 ? result * 0 : result);
}

// The processor flushes from construction to `finish`, which comes after the sums are complete
// and says whether it flushed as the definition does.
#if defined(LOGITD_BUILD_NEON)
class Flushing {
 public:
  LOGITD_INLINE Flushing() {
    asm volatile("mrs %0, fpcr" : "=r"(saved_));
    asm volatile("msr fpcr, %0\n\tmsr fpsr, xzr" : : "r"(saved_ | kFlushToZero) : "memory");
  }

  // Arm decides before it rounds, so any result that it flushed is in doubt.
  template <int Rows, int Columns>
  LOGITD_INLINE bool finish(Vec (&sums)[Rows][Columns]) {
    LOGITD_UNROLL
    for (int i = 0; i < Rows * Columns; ++i) {
      Vec& sum = sums[i / Columns][i % Columns];
      asm volatile("" : "+w"(sum.lo), "+w"(sum.hi));
    }
    uint64_t status;
    asm volatile("mrs %0, fpsr\n\tmsr fpcr, %1" : "=&r"(status) : "r"(saved_) : "memory");
    return !(status & kUnderflow);
  }

 private:
  static constexpr uint64_t kFlushToZero = 1 << 24, kUnderflow = 1 << 3;
  uint64_t saved_;
};
#elif !defined(LOGITD_BUILD_PORTABLE)
class Flushing {
 public:
  LOGITD_INLINE Flushing() {
    asm volatile("stmxcsr %0" : "=m"(saved_));
    set(saved_ | kFlushToZero | kDenormalsAreZero);
  }

  // `add_product` is volatile, and so stays ahead of this.
  template <class Sums>
  LOGITD_INLINE bool finish([[maybe_unused]] Sums& sums) {
#ifdef LOGITD_EMULATED
    asm volatile("" : "+m"(sums));
#endif
    set(saved_);
    return true;
  }

 private:
  LOGITD_INLINE static void set(uint32_t mode) { asm volatile("ldmxcsr %0" ::"m"(mode) : "memory"); }

  static constexpr uint32_t kFlushToZero = 1 << 15, kDenormalsAreZero = 1 << 6;
  uint32_t saved_;
};
#else
class Flushing;
#endif

}  // namespace
}  // namespace logitd
