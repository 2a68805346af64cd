// From a host's LoadOptions to a backend and drafters. Python makes the same choices in _device.py
// and _drafting.py, where it can also fetch, convert and remember.
#pragma once

#include <memory>
#include <vector>

#include "draft/drafter.h"
#include "kapitsa/llm.h"
#include "model/model.h"
#include "model/native_file.h"

namespace kapitsa::api {

std::shared_ptr<Backend> open_backend(const LoadOptions& options);

std::vector<std::shared_ptr<Drafter>> load_drafters(const LoadOptions& options,
                                                    const NativeFile& target_file,
                                                    const std::shared_ptr<const Model>& target,
                                                    const std::shared_ptr<Backend>& backend);

std::vector<Token> read_end_tokens(const NativeFile& file);

}  // namespace kapitsa::api
