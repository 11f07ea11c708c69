#include "isa.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace logitd {

extern const Kernels kAvx512Bf16Kernels, kAvx512Kernels, kAvx2Kernels, kNeonKernels,
    kPortableKernels;

// The compiler's checks also ask whether the operating system saves the registers.
#ifdef LOGITD_EMULATED
#define LOGITD_SUPPORTS_AVX512(feature) true
#define LOGITD_IS_AMD true
#else
#define LOGITD_SUPPORTS_AVX512(feature) __builtin_cpu_supports("avx512" feature)
#define LOGITD_IS_AMD __builtin_cpu_is("amd")
#endif

std::vector<const Kernels*> supported_builds() {
  std::vector<const Kernels*> builds;
#ifdef LOGITD_HAS_AVX2
  // Every processor with both also has F16C, which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifdef LOGITD_HAS_AVX512
    if (LOGITD_SUPPORTS_AVX512("f") && LOGITD_SUPPORTS_AVX512("bw") &&
        LOGITD_SUPPORTS_AVX512("dq") && LOGITD_SUPPORTS_AVX512("vl")) {
      // Intel's current cores are reported to run `vdpbf16ps` slower than the two multiply-adds.
      if (LOGITD_SUPPORTS_AVX512("bf16") && LOGITD_IS_AMD) builds.push_back(&kAvx512Bf16Kernels);
      builds.push_back(&kAvx512Kernels);
    }
#endif
    builds.push_back(&kAvx2Kernels);
  }
#endif
#ifdef LOGITD_HAS_NEON
  builds.push_back(&kNeonKernels);
#endif
  builds.push_back(&kPortableKernels);
  return builds;
}

ChosenBuild choose_build(const std::vector<const Kernels*>& builds, const std::string& wanted) {
  const auto is_wanted = [&](const Kernels* each) { return wanted.empty() || each->name == wanted; };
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
