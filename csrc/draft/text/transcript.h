#pragma once

#include <span>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "draft/text/text_encoder.h"

namespace kapitsa {

// A sequence in the tokens of a drafter that has a vocabulary of its own. Further text can change
// how the last word is split, so that word waits as bytes, and the tokens before it are final.
//
// A text that outgrows the drafter's window keeps its opening, which holds the attention sinks and
// the start of the template, and its most recent part.
class Transcript {
 public:
  Transcript(const TextEncoder& encoder, int window) : encoder_(&encoder), window_(window) {}

  std::span<const Token> tokens() const { return visible_; }  // the final ones in the window
  const std::string& last_word() const { return last_word_; }

  // Both return how many of the former tokens() are still in place.
  int restart(std::span<const Token> prompt);
  int append(std::string_view bytes);

  void save(ByteWriter& writer) const;
  void load(ByteReader& reader);

 private:
  int show();

  const TextEncoder* encoder_;
  int window_;
  std::vector<Token> all_;
  int dropped_ = 0;  // after the opening
  std::vector<Token> visible_;
  std::string last_word_;
};

}  // namespace kapitsa
