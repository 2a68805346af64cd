// Compiling shaders, and making pipelines of their kernels.
#pragma once

#include <string>

#include "gpu.h"
#include "objects.h"

namespace emulation {

struct CompileOptions;

// Serves as a function too.
struct Pipeline : Object {
  explicit Pipeline(const Kernel& compiled) : kernel(&compiled) {}
  size_t width() { return kLanes; }
  size_t most_threads() { return setting_or("most_threads", kMostThreads); }
  Method find(std::string_view selector) const override;

  const Kernel* kernel;
};

// On failure these set `error` and return nil.
Object* new_library(const std::string& source, const CompileOptions* options, Object** error);
Object* new_pipeline(const Kernel& kernel, Object** error);

}  // namespace emulation
