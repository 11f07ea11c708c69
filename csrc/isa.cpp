#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace logitd {

extern const Kernels kAvx2Kernels, kNeonKernels, kPortableKernels;

static const Kernels& choose_kernels() {
  std::vector<const Kernels*> best_first;
#ifdef LOGITD_HAS_AVX2
  // Every processor with both also has F16C, which older compilers cannot ask for.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    best_first.push_back(&kAvx2Kernels);
  }
#endif
#ifdef LOGITD_HAS_NEON
  best_first.push_back(&kNeonKernels);
#endif
  best_first.push_back(&kPortableKernels);

  const char* wanted = std::getenv("LOGITD_ISA");
  if (!wanted || !*wanted) return *best_first.front();
  std::string names;
  for (const Kernels* build : best_first) {
    if (build->name == std::string(wanted)) return *build;
    names += (names.empty() ? "" : ", ") + std::string(build->name);
  }
  throw std::invalid_argument("LOGITD_ISA must be one of these on this machine: " + names + ".");
}

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

}  // namespace logitd
