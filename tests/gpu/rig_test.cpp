// The self-test, beside the operation suite that is linked with this.
#include <algorithm>

#include "api/device.h"
#include "backend/metal/metal_backend.h"
#include "harness.h"

namespace kapitsa::testing {
namespace {

TEST(the_whole_self_test_passes) {
  const std::optional<std::string> fault = api::test_metal("");
  CHECK(!fault, fault.value_or(""));
}

// Each way of using threadgroup memory or barriers, for the slow sanitizers.
TEST(a_short_self_test_passes) {
  const auto keeps_kernels = metal::make_backend(1);
  const std::vector<std::string> known = metal::self_test_parts();
  for (const char* part : {metal::kCommonPart, "q4g64", "k6h", "iq4", "attend_128", "attend_q8_256",
                           "attend_512", "delta_advance_128", metal::kSparsePart}) {
    CHECK(std::ranges::find(known, part) != known.end(), part);
    const std::optional<std::string> fault = metal::self_test(part);
    CHECK(!fault, fault.value_or(""));
  }
}

}  // namespace
}  // namespace kapitsa::testing
