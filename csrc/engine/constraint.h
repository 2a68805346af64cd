#pragma once

#include <cstdint>
#include <span>

#include "kapitsa/tree.h"

namespace kapitsa {

// Limits one reply to a grammar. It sees the accepted path only, one token after another, so it
// never has to go back, and a guess that it forbids is simply not chosen.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Sets bit t % 32 of word t / 32 for each token t that may come next. The words start as zeros.
  // Returns false if any token may.
  virtual bool mask(std::span<uint32_t> allowed) = 0;
  virtual void advance(Token token) = 0;
};

}  // namespace kapitsa
