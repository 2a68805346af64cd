#pragma once

#include <sstream>

#include "kapitsa/error.h"

namespace kapitsa {

// Throws an Error whose message is the parts, joined.
template <typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace kapitsa
