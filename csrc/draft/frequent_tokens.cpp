#include "draft/frequent_tokens.h"

#include <algorithm>
#include <array>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int kFewest = 32768;
constexpr int kRecent = 512;
constexpr int kSteps = 16;
constexpr int kTokensPerMiss = 64;

}  // namespace

int frequent_tokens(std::span<const Token> text, const Vocabulary& vocabulary) {
  if (vocabulary.size() <= kFewest) return 0;
  const auto step = static_cast<int>(ceil_div(vocabulary.size(), kSteps));
  const auto recent = text.last(std::min(kRecent, count_of(text)));
  std::array<int, kSteps> uses = {};
  for (const Token token : recent) {
    // Special tokens often have the last ids, and are rare in a reply.
    if (!vocabulary[token].empty()) ++uses[token / step];
  }
  int steps = kSteps;
  int misses = count_of(recent) / kTokensPerMiss;
  while (steps > 1 && uses[steps - 1] <= misses) misses -= uses[--steps];
  return steps == kSteps ? 0 : std::max(kFewest, steps * step);
}

}  // namespace kapitsa
