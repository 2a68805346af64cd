#pragma once

#include <algorithm>
#include <functional>
#include <span>

#include "model/vocabulary.h"

namespace kapitsa {

// How many of the first ids a drafter should score for this text; 0 for all.
//
// A tokenizer numbers its tokens roughly by frequency, and the head is much of a draft's cost. But
// each language has its own range, so the cut follows the ids that the text has lately used.
int frequent_tokens(std::span<const Token> text, const Vocabulary& vocabulary);

// The same for a pass that several texts share: enough for each of them.
template <typename Items, typename Text>
int frequent_tokens(const Items& items, Text text_of, const Vocabulary& vocabulary) {
  int most = 0;
  for (const auto& item : items) {
    const int count = frequent_tokens(std::invoke(text_of, item), vocabulary);
    if (count == 0) return 0;
    most = std::max(most, count);
  }
  return most;
}

}  // namespace kapitsa
