#pragma once

#include <functional>
#include <memory>

#include "model/model.h"
#include "model/native_file.h"

namespace kapitsa {

// Builds a model on a backend. Throws if a tensor is missing, misshapen, damaged or left over.
// `poll` is called between tensors, and may throw to abandon the load.
std::shared_ptr<Model> load_model(const NativeFile& file, Backend& backend,
                                  const std::function<void()>& poll = {});

}  // namespace kapitsa
