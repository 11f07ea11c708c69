#include "isa.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "integer/kernels.h"

#ifdef LOGITD_HAS_AVX_VNNI
#include <cpuid.h>
#elif defined(LOGITD_HAS_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace logitd {

extern const Kernels kAvx512Bf16Kernels, kAvx512Kernels, kAvx2Kernels, kNeonKernels,
    kPortableKernels;
extern const IntegerKernels kAvx512VnniIntegers, kAvxVnniIntegers, kAvx2Integers, kNeonDotIntegers,
    kNeonIntegers, kPortableIntegers;

// The compiler's checks also ask whether the operating system saves the registers.
#ifdef LOGITD_EMULATED
#define LOGITD_SUPPORTS_AVX512(feature) true
#define LOGITD_IS_AMD true
#else
#define LOGITD_SUPPORTS_AVX512(feature) __builtin_cpu_supports("avx512" feature)
#define LOGITD_IS_AMD __builtin_cpu_is("amd")
#endif

namespace {

#ifdef LOGITD_HAS_AVX_VNNI
// Older compilers cannot ask for it by name.
bool has_avx_vnni() {
#ifdef LOGITD_EMULATED
  return true;
#else
  unsigned features, ignored;
  return __get_cpuid_count(7, 1, &features, &ignored, &ignored, &ignored) && features >> 4 & 1;
#endif
}
#endif

#ifdef LOGITD_HAS_NEON_DOT
bool has_neon_dot() {
#if defined(__linux__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<Kernels> find_builds() {
  std::vector<Kernels> builds;
  const auto add = [&](const char* name, const Kernels& floats, const IntegerKernels& integers) {
    builds.push_back(floats);
    builds.back().name = name, builds.back().integers = &integers;
  };
#ifdef LOGITD_HAS_AVX2
  // Every processor with both also has F16C, which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef LOGITD_HAS_AVX512
    if (LOGITD_SUPPORTS_AVX512("f") && LOGITD_SUPPORTS_AVX512("bw") &&
        LOGITD_SUPPORTS_AVX512("dq") && LOGITD_SUPPORTS_AVX512("vl")) {
      const auto& integers = LOGITD_SUPPORTS_AVX512("vnni") ? kAvx512VnniIntegers : kAvx2Integers;
      // Intel's current cores are reported to run `vdpbf16ps` slower than the two multiply-adds.
      if (LOGITD_SUPPORTS_AVX512("bf16") && LOGITD_IS_AMD) {
        add("avx512", kAvx512Bf16Kernels, integers);
      }
      add("avx512", kAvx512Kernels, integers);
    }
#endif
#ifdef LOGITD_HAS_AVX_VNNI
    if (has_avx_vnni()) add("avx-vnni", kAvx2Kernels, kAvxVnniIntegers);
#endif
    add("avx2", kAvx2Kernels, kAvx2Integers);
  }
#endif
#ifdef LOGITD_HAS_NEON_DOT
  if (has_neon_dot()) add("neon-dot", kNeonKernels, kNeonDotIntegers);
#endif
#ifdef LOGITD_HAS_NEON
  add("neon", kNeonKernels, kNeonIntegers);
#endif
  add("portable", kPortableKernels, kPortableIntegers);
  return builds;
}

}  // namespace

std::vector<const Kernels*> supported_builds() {
  // Never freed, since a thread may still compute while the process ends.
  static const auto& found = *new std::vector<Kernels>(find_builds());
  std::vector<const Kernels*> builds;
  for (const Kernels& build : found) builds.push_back(&build);
  return builds;
}

ChosenBuild choose_build(const std::vector<const Kernels*>& builds, const std::string& wanted) {
  const auto is_wanted = [&](const Kernels* each) {
    return wanted.empty() || each->name == wanted;
  };
  auto build = std::find_if(builds.begin(), builds.end(), is_wanted);
  if (build == builds.end()) {
    std::string names, last;
    for (const Kernels* each : builds) {
      if (each->name != last) names += (names.empty() ? "" : ", ") + (last = each->name);
    }
    throw std::invalid_argument("LOGITD_ISA must be one of these on this machine: " + names + ".");
  }
  std::vector<std::string> rejected;
  for (; *build != builds.back() && !passes_self_test(**build); ++build) {
    const bool native = (*build)->has_bfloat16_instructions;
    rejected.push_back((*build)->name + std::string(native ? " with BF16" : ""));
  }
  return {*build, rejected};
}

const ChosenBuild& chosen_build() {
  static const ChosenBuild choice = [] {
    const char* wanted = std::getenv("LOGITD_ISA");
    return choose_build(supported_builds(), wanted ? wanted : "");
  }();
  return choice;
}

const Kernels& kernels() {
  static const Kernels& chosen = *chosen_build().build;
  return chosen;
}

}  // namespace logitd
