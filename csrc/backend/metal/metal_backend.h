// Apple GPUs. In a build without Metal these come from absent.cpp. docs/metal.md has the design.
#pragma once

#include <memory>
#include <optional>
#include <string>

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

// Whether this build and this machine have a GPU to try.
bool present();

// Compiles the shaders, unless another backend or its memory is alive. Throws with Metal's message.
// `host_threads` is for Backend::host(), as in cpu::make_backend.
std::shared_ptr<Backend> make_backend(int host_threads = 0, Limits limits = {});

// Whether this is a Metal backend that a failed command buffer has put out of use. Any thread may
// ask, even during a pass.
bool failed(const Backend& backend);

// Changes whenever a shader does.
std::string shader_digest();

// Runs every kernel beside the CPU, and describes the first that differs by more than rounding or
// that breaks the exactness contract.
std::optional<std::string> self_test(Backend& gpu);

}  // namespace kapitsa::metal
