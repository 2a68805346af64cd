#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kapitsa/tree.h"

namespace kapitsa {

// The bytes that each token adds to the text. Special tokens add none, and nor do the ids that pad
// a model's tables beyond its tokenizer.
class Vocabulary {
 public:
  Vocabulary() = default;
  explicit Vocabulary(std::string_view stored);
  static std::string store(std::span<const std::string> tokens);

  // How many ids the tokenizer defines; 0 for a model that came without one.
  int size() const { return static_cast<int>(starts_.size()) - 1; }
  std::string_view operator[](Token token) const;

 private:
  std::string bytes_;
  std::vector<size_t> starts_ = {0};
};

// Throws unless each id is one of a model's `vocabulary`.
void check_tokens(std::span<const Token> tokens, int vocabulary);

}  // namespace kapitsa
