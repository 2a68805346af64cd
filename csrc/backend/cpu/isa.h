// Choosing the instruction set at run time.
#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"

namespace kapitsa::cpu {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
};

// Those that this build has and this processor can run, fastest first. The last is "portable".
std::vector<Isa> available_isas();

// The one of this name, or the fastest if the name is empty. Throws if it cannot run here.
Isa find_isa(std::string_view name);

}  // namespace kapitsa::cpu
