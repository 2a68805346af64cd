#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kapitsa/tree.h"

namespace kapitsa {

// Limits one reply to a grammar. It sees the accepted path only, one token after another, so it
// never has to go back. It may also tell the planner which guesses it forbids or forces.
class Constraint {
 public:
  virtual ~Constraint() = default;

  // Sets bit t % 32 of word t / 32 for each token t that may come next. The words start as zeros.
  // Returns false if any token may.
  virtual bool mask(std::span<uint32_t> allowed) = 0;
  virtual void advance(Token token) = 0;

  // The tokens that must follow a path, or nothing if the path itself is forbidden.
  using Continuation = std::optional<std::vector<Token>>;
  // One for each path from the newest token, or none at all if it cannot tell in this round.
  // A wrong answer costs only time, since the mask still decides.
  virtual std::vector<Continuation> look_ahead(const std::vector<std::vector<Token>>& /*paths*/) {
    return {};
  }

  // Says what the sampler will probably choose, so that all the masks of a round can be made at
  // once. For each coming position it has its favourite tokens, of which it will take the first
  // that is allowed. The next position follows only the last of them. This too affects only time.
  virtual void expect(const std::vector<std::vector<Token>>& /*favourites*/) {}
};

}  // namespace kapitsa
