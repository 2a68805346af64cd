#pragma once

#include <span>

#include "model/vocabulary.h"

namespace kapitsa {

// How many of the first ids a drafter should score for this text; 0 for all.
//
// A tokenizer numbers its tokens roughly by frequency, and the head is much of a draft's cost. But
// each language has its own range, so the cut follows the ids that the text has lately used.
int frequent_tokens(std::span<const Token> text, const Vocabulary& vocabulary);

}  // namespace kapitsa
