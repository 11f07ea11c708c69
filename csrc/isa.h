// The builds of the kernels, and the choice between them.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace logitd {

// Those that this processor runs, the best first. The last is the plain one.
std::vector<const Kernels*> supported_builds();

// Whether a few small jobs give a build the plain one's bits.
bool passes_self_test(const Kernels& build);

struct ChosenBuild {
  const Kernels* build;
  std::vector<std::string> rejected;  // better builds that failed the self-test
};

// The first of `builds` that passes, from the one named `wanted` on if that is not empty.
ChosenBuild choose_build(const std::vector<const Kernels*>& builds, const std::string& wanted);

// What `kernels()` gives.
const ChosenBuild& chosen_build();

}  // namespace logitd
