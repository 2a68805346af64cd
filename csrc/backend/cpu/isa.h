// Choosing the instruction set at run time.
#pragma once

#include <string_view>
#include <vector>

#include "backend/cpu/kernels.h"
#include "base/clock.h"

namespace kapitsa::cpu {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
};

// Those that this build has and this processor can run, fastest first. The last is "portable".
std::vector<Isa> available_isas();

// Whether the first multiplies 8 rows by 4-bit weights over 5% faster, in 100 small products.
bool clearly_faster(const Kernels& first, const Kernels& second, const Clock& clock);

// The one of this name, or the fastest if the name is empty. Throws if it cannot run here.
Isa find_isa(std::string_view name);

}  // namespace kapitsa::cpu
