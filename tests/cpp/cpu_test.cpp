// The choice of instruction set.
#include <algorithm>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "harness.h"

namespace kapitsa::testing {
namespace {

TEST(the_fastest_instruction_set_is_the_default_and_missing_ones_are_refused) {
  const std::vector<cpu::Isa> isas = cpu::available_isas();
  CHECK(cpu::make_backend(1)->name() == "cpu-" + std::string(isas[0].name) + "-1t", isas[0].name);
  for (const std::string_view name :
       {"avx512", "avx512bw", "avxvnni", "avx2", "i8mm", "neon", "portable", "abacus"}) {
    bool refused = false;
    try {
      cpu::make_backend(1, name);
    } catch (const Error&) {
      refused = true;
    }
    CHECK(refused == (std::ranges::count(isas, name, &cpu::Isa::name) == 0), name);
  }
}

// The clock is scripted: it is read before and after each product, and the two take turns.
TEST(an_instruction_set_goes_first_only_if_its_best_time_is_clearly_less) {
  const std::vector<cpu::Isa> isas = cpu::available_isas();
  for (const auto& [own_ms, expected] : {std::pair{0.5, true}, {0.99, false}, {2.0, false}}) {
    int reads = 0;
    const auto clock = [&, own = own_ms] {
      const int read = reads++;
      const double disturbed = read < 20 ? 50 : 0;
      return read % 2 == 0 ? 0 : read % 4 == 1 ? own + disturbed : 1;
    };
    CHECK(cpu::clearly_faster(*isas[0].kernels, *isas[0].kernels, clock) == expected, own_ms);
  }
}

}  // namespace
}  // namespace kapitsa::testing
