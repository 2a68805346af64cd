#pragma once

#include <stdexcept>

namespace kapitsa {

// Bad input, or a resource that ran out. The message is one line and names the cause.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace kapitsa
