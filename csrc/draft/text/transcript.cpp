#include "draft/text/transcript.h"

#include <algorithm>

#include "base/numbers.h"

namespace kapitsa {
namespace {

// The most tokens of an unfinished word that may still be split anew. Each costs a row in the first
// draft step of every round.
constexpr int kMostWaitingTokens = 6;

}  // namespace

// The prompt may end inside a word too.
void Transcript::restart(std::span<const Token> prompt) {
  last_word_ = prompt.size() > 1 ? encoder_->bytes(prompt.back()) : "";
  if (!last_word_.empty()) prompt = prompt.first(prompt.size() - 1);
  tokens_.assign(prompt.begin(), prompt.end());
}

void Transcript::append(std::string_view bytes) {
  last_word_ += bytes;
  std::string_view rest = last_word_;
  while (!rest.empty() && encoder_->word(rest) < rest.size()) {
    const size_t length = encoder_->word(rest);
    encoder_->encode_word(rest.substr(0, length), tokens_);
    rest.remove_prefix(length);
  }
  std::erase(tokens_, kNoToken);

  // A draft needs one final token to start from.
  std::vector<Token> waiting;
  encoder_->encode(rest, waiting);
  last_word_.clear();
  for (int at = 0; at < count_of(waiting); ++at) {
    if (tokens_.empty() || count_of(waiting) - at > kMostWaitingTokens) {
      tokens_.push_back(waiting[at]);
    } else {
      last_word_ += encoder_->bytes(waiting[at]);
    }
  }
}

}  // namespace kapitsa
