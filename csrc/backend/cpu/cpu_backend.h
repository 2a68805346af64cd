#pragma once

#include <memory>
#include <string_view>

#include "backend/cpu/products.h"
#include "backend/cpu/thread_tuner.h"

namespace kapitsa::cpu {

inline constexpr int kMaxThreads = 1024;

// No threads means usable_cores(), and no name means the fastest instruction set.
std::shared_ptr<Backend> make_backend(int threads = 0, std::string_view isa = {},
                                      InputHook hook = {});

// Throws for another kind of backend.
ThreadTuner& tuner_of(Backend& backend);

}  // namespace kapitsa::cpu
