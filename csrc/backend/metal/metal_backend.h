// Apple GPUs. In a build without Metal these come from absent.cpp. docs/metal.md has the design.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "kapitsa/error.h"

namespace kapitsa::metal {

// The GPU lacks the memory or the kernels for a model that may be sound, and that the CPU may run.
class Unfit : public Error {
 public:
  using Error::Error;
};

// Where long passes are cut. Neither changes a result.
struct Limits {
  // Multiply-adds in a command buffer, and about so in one dispatch. The slowest Apple GPU is rated
  // at over 10^12 a second, and the system kills work that holds the GPU for seconds.
  int64_t work = int64_t{1} << 35;
  size_t scratch_bytes = size_t{32} << 20;
};

// The self-test comes in parts. Every model needs this one. Each other is named for a weight type,
// or for a variant of a kernel.
inline constexpr const char* kCommonPart = "common";
// This one has the kernels for several residual streams too, since the same models need both.
inline constexpr const char* kSparsePart = "sparse attention";

// Hears of each other part when a model first needs it, and may refuse it by throwing Unfit.
using Admission = std::function<void(const std::string& part)>;

// A GPU is unsupported if it lacks simdgroup matrices. One whose host did not compile counts as
// present. In both cases make_backend throws, and says why.
enum class Gpu : uint8_t { kNone, kUnsupported, kPresent };
Gpu find_gpu();

// Whether there is a GPU on which the kernels should work, so that a failure there is a fault.
inline bool present() { return find_gpu() == Gpu::kPresent; }

// `host_threads` is for Backend::host(), as in cpu::make_backend.
std::shared_ptr<Backend> make_backend(int host_threads = 0, Limits limits = {},
                                      const Admission& admit = {});

// Whether this is a Metal backend that a failed command buffer has put out of use. Any thread may
// ask, even during a pass.
bool failed(const Backend& backend);

// Changes whenever a shader does.
std::string shader_digest();

std::vector<std::string> self_test_parts();

// Runs a part's kernels beside the CPU, and describes the first that differs by more than rounding
// or that breaks the exactness contract. Throws Unfit if one does not compile. `progress` gets the
// share that is done, from 0 to 1, and may throw to abandon the test.
std::optional<std::string> self_test(const std::string& part,
                                     const std::function<void(double)>& progress = {});

}  // namespace kapitsa::metal
