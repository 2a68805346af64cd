#pragma once

#include <span>
#include <string>
#include <vector>

#include "draft/text/text_encoder.h"

namespace kapitsa {

// A sequence in the tokens of a drafter that has a vocabulary of its own. Further text can change
// how the last word is split, so that word waits as bytes, and the tokens before it are final.
class Transcript {
 public:
  explicit Transcript(const TextEncoder& encoder) : encoder_(&encoder) {}

  std::span<const Token> tokens() const { return tokens_; }  // the final ones
  const std::string& last_word() const { return last_word_; }

  void restart(std::span<const Token> prompt);
  void append(std::string_view bytes);

 private:
  const TextEncoder* encoder_;
  std::vector<Token> tokens_;
  std::string last_word_;
};

}  // namespace kapitsa
