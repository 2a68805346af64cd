#pragma once

#include <sstream>

#include "kapitsa/error.h"

namespace kapitsa {

// A file is not as it was written, so writing it again may help.
class Damaged : public Error {
 public:
  using Error::Error;
};

// Throws an Error, or one kind of it, whose message is the parts, joined.
template <typename Kind = Error, typename... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Kind(message.str());
}

template <typename Kind = Error, typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail<Kind>(parts...);
}

}  // namespace kapitsa
