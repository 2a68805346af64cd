#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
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
  struct Slot {
    uint32_t hash = 0;
    Token token = kNoToken;
  };

  size_t place_of(std::string_view bytes, uint32_t hash) const;  // of its slot, or a free one
  Token find(std::string_view bytes) const;

  const Vocabulary& vocabulary_;
  PreTokenizer rule_;
  // Open addressing. Each pass empties the processor's caches while the other threads wait for
  // these lookups, and std::unordered_map would take three more cache misses for each.
  std::vector<Slot> slots_;
};

// Finds the tokens that start with some bytes.
class PrefixIndex {
 public:
  PrefixIndex(const Vocabulary& vocabulary, int tokens);

  // Those that go on beyond `start`, which begins with the bytes of the token `first`.
  std::span<const Token> longer_than(std::string_view start, Token first) const;

 private:
  const Vocabulary& vocabulary_;
  std::vector<Token> sorted_;
  // By token: where those that extend it lie in sorted_. A search of it all would miss the cache
  // at every step.
  std::vector<std::pair<int, int>> extensions_;
};

}  // namespace kapitsa
