// What only a GPU and its compiler have. The tests put a stand-in in this file's place, so it holds
// no logic.
#pragma once

// NVRTC has no standard library. It gets those headers empty, and this is what we use of them.
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;

namespace std {
enum class byte : unsigned char {};
template <class T, T>
struct integral_constant;
using ::fabs, ::floor, ::frexp, ::isfinite, ::ldexp, ::memcpy, ::memset;
}  // namespace std

#define __FLT_MAX__ 0x1.fffffep127f
#define HUGE_VAL __longlong_as_double(0x7ff0000000000000)
#define __builtin_inff() __builtin_bit_cast(float, 0x7f800000)
#define __builtin_nanf(payload) __uint_as_float(0x7fc00000)
#define __builtin_fabsf fabsf
#define __builtin_sqrtf sqrtf

#define LOGITD_PRAGMA(words) _Pragma(#words)
#define LOGITD_UNROLL_BY(turns) LOGITD_PRAGMA(unroll(turns))

// The bounds tell the compiler not to spill registers for the sake of more blocks at once.
#define LOGITD_KERNEL(Job)                                                     \
  extern "C" __global__ void __launch_bounds__(logitd::cuda::Job::kThreads, 1) \
      Job(const __grid_constant__ logitd::cuda::Job job) {                     \
    logitd::cuda::run(job);                                                    \
  }

inline float half_to_float(uint16_t half) {
  float widened;
  asm("cvt.f32.f16 %0, %1;" : "=f"(widened) : "h"(half));
  return widened;
}

// A warp adds the product of 16 x 32 bytes and 32 x 8 to 16 x 8 sums, on tensor cores.
template <bool SignedA, bool SignedB>
inline void multiply_bytes(int32_t (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define LOGITD_MMA(types)                                                   \
  asm volatile("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 "       \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (SignedA && SignedB) LOGITD_MMA("s8.s8");
  else if constexpr (SignedA) LOGITD_MMA("s8.u8");
  else if constexpr (SignedB) LOGITD_MMA("u8.s8");
  else LOGITD_MMA("u8.u8");
#undef LOGITD_MMA
}

// Begins to copy 16 bytes from global memory to shared.
inline void copy_async(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(
                   uint32_t(__cvta_generic_to_shared(to))),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

// Closes a group of this thread's copies.
inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest few.
template <int Latest>
inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Latest) : "memory");
}
