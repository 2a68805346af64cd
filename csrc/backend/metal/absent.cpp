// For builds without Metal.
#include "backend/metal/metal_backend.h"
#include "base/check.h"

namespace kapitsa::metal {
namespace {

constexpr const char* kAbsent = "this build has no Metal backend, which needs Apple silicon";

}  // namespace

bool present() { return false; }
std::shared_ptr<Backend> make_backend(int /*host_threads*/, Limits /*limits*/) { fail(kAbsent); }
bool failed(const Backend& /*backend*/) { return false; }
std::string shader_digest() { fail(kAbsent); }
std::optional<std::string> self_test(Backend& /*gpu*/) { fail(kAbsent); }

}  // namespace kapitsa::metal
