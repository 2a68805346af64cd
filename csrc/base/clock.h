#pragma once

#include <chrono>
#include <functional>

namespace kapitsa {

// Milliseconds since some fixed moment. Whatever acts on time takes one, so tests can supply it.
using Clock = std::function<double()>;

inline double steady_ms() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration<double, std::milli>(now).count();
}

}  // namespace kapitsa
