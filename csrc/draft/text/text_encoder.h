#pragma once

#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "draft/text/pre_tokenizer.h"

namespace kapitsa {

// Guesses how a tokenizer splits a text, from the bytes of its tokens alone. BPE numbers its tokens
// in the order of their merges, so the guess is nearly always right. It serves drafts only, where a
// wrong split costs speed and never text.
class TextEncoder {
 public:
  // Uses the first `tokens` ids. The vocabulary must outlive it.
  TextEncoder(const Vocabulary& vocabulary, int tokens);

  std::string_view bytes(Token token) const { return vocabulary_[token]; }

  // The bytes in the first word of a text that is not empty. No token spans two words.
  size_t word(std::string_view text) const;

  // These append to `tokens`. The second gives kNoToken for each byte that no token spells, and the
  // first leaves such bytes out.
  void encode(std::string_view text, std::vector<Token>& tokens) const;
  void encode_word(std::string_view word, std::vector<Token>& tokens) const;

 private:
  Token find(std::string_view bytes) const;

  const Vocabulary& vocabulary_;
  PreTokenizer rule_;
  std::unordered_map<std::string_view, Token> ids_;
};

// Finds the tokens that start with some bytes.
class PrefixIndex {
 public:
  PrefixIndex(const Vocabulary& vocabulary, int tokens);

  // Those that go on beyond `start`.
  std::span<const Token> longer_than(std::string_view start) const;

 private:
  const Vocabulary& vocabulary_;
  std::vector<Token> sorted_;
};

}  // namespace kapitsa
