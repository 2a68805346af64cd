#include "operands.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"

namespace kapitsa::testing {
namespace {

Backend* current = nullptr;

}  // namespace

Backend& backend_under_test() { return *current; }

void for_each_backend(const std::function<void(Backend& backend)>& body) {
  for_each_isa([&](std::string_view isa) {
    const auto backend = cpu::make_backend(3, isa);
    body(*(current = backend.get()));
  });
  if (!metal::present()) return;
  try {
    // Limits so low that these small operations are cut into pieces too.
    const auto backend = metal::make_backend(1, {.work = 1 << 21, .scratch_bytes = 1 << 15});
    body(*(current = backend.get()));
  } catch (const Error& error) {
    fail(error.what(), " (metal)");
  }
}

}  // namespace kapitsa::testing
