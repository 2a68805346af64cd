#pragma once

#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"

namespace kapitsa::api {

// Chooses the backend for "auto", "cpu" or "metal". Metal must first pass its self-test.
class Device {
 public:
  // With 0 `threads` it takes the usable cores. The self-test's verdict is kept in `verdict_file`
  // until the GPU, the shaders or the system changes, or without one for the life of the process.
  Device(std::string name, int threads, const std::string& verdict_file = "");

  const std::shared_ptr<Backend>& backend() const { return backend_; }

  // Why "auto" passed over a GPU, if it did.
  const std::optional<std::string>& refusal() const { return refusal_; }

  // For a model that the GPU cannot run: moves to the CPU, unless Metal was asked for by name.
  bool fall_back();

 private:
  void open_cpu();

  std::string name_;
  int threads_;
  std::shared_ptr<Backend> backend_;
  std::optional<std::string> refusal_;
};

// Runs Metal's self-test, and gives the fault if there is one. An error such as a lack of memory
// may pass, so it is thrown and not written down.
std::optional<std::string> test_metal(Backend& gpu, const std::string& verdict_file);

}  // namespace kapitsa::api
