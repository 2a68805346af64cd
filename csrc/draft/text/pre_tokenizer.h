#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "model/vocabulary.h"

namespace kapitsa {

// The common ways to cut a text into words, which no token may span. Beyond ASCII, the classes of
// characters are approximate.
enum class PreTokenizer : uint8_t {
  kGpt2LoneDigits,  // every digit is a word
  kGpt2,
  kGpt4,  // up to three digits; a mark may lead a word, and newlines may follow marks
  kSentencePiece,
};

// The one that could have given these tokens.
PreTokenizer guess_pre_tokenizer(const Vocabulary& vocabulary);

// The bytes in the first word of a text that is not empty. It may start or end inside a character.
size_t first_word(PreTokenizer rule, std::string_view text);

// The bytes in its first character.
size_t first_character(std::string_view text);

}  // namespace kapitsa
