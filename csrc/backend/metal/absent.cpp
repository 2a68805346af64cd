// For builds without Metal.
#include "backend/metal/metal_backend.h"
#include "base/check.h"

namespace kapitsa::metal {
namespace {

// sources.cmake writes this file, a string, if the Metal host does not compile.
#if __has_include("metal_compile_error.inc")
constexpr Gpu kGpu = Gpu::kPresent;
constexpr const char* kAbsent = "its host did not compile when Kapitsa was built: "
#include "metal_compile_error.inc"
    ;
#else
constexpr Gpu kGpu = Gpu::kNone;
constexpr const char* kAbsent = "this build has no Metal backend, which needs Apple silicon";
#endif

}  // namespace

Gpu find_gpu() { return kGpu; }
std::shared_ptr<Backend> make_backend(int /*host_threads*/, Limits /*limits*/,
                                      const Admission& /*admit*/) {
  fail(kAbsent);
}
bool failed(const Backend& /*backend*/) { return false; }
std::string shader_digest() { fail(kAbsent); }
std::vector<std::string> self_test_parts() { fail(kAbsent); }
std::optional<std::string> self_test(const std::string& /*part*/,
                                     const std::function<void(double)>& /*progress*/) {
  fail(kAbsent);
}

}  // namespace kapitsa::metal
