#include "draft/text/text_encoder.h"

#include <algorithm>
#include <numeric>

namespace kapitsa {
namespace {

constexpr size_t kLongestTag = 32;

}  // namespace

// Of two tokens with the same bytes, the earlier is the byte fallback.
TextEncoder::TextEncoder(const Vocabulary& vocabulary, int tokens)
    : vocabulary_(vocabulary), rule_(guess_pre_tokenizer(vocabulary)) {
  ids_.reserve(std::min(tokens, vocabulary.size()));
  for (Token token = 0; token < std::min(tokens, vocabulary.size()); ++token) {
    if (!vocabulary[token].empty()) ids_[vocabulary[token]] = token;
  }
}

Token TextEncoder::find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found != ids_.end() ? found->second : kNoToken;
}

// No merge leads to an added token such as <think>, nor to "don't" from the two words that most
// tokenizers make of it.
size_t TextEncoder::word(std::string_view text) const {
  if (text[0] == '<') {
    const size_t end = text.substr(0, kLongestTag).find('>');
    if (end != text.npos && find(text.substr(0, end + 1)) != kNoToken) return end + 1;
  }
  const size_t length = first_word(rule_, text);
  if (!text.substr(length).starts_with('\'')) return length;
  const size_t joined = length + first_word(rule_, text.substr(length));
  return joined > length + 1 && find(text.substr(0, joined)) != kNoToken ? joined : length;
}

void TextEncoder::encode(std::string_view text, std::vector<Token>& tokens) const {
  const auto before = std::ssize(tokens);
  while (!text.empty()) {
    const size_t length = word(text);
    encode_word(text.substr(0, length), tokens);
    text.remove_prefix(length);
  }
  tokens.erase(std::remove(tokens.begin() + before, tokens.end(), kNoToken), tokens.end());
}

void TextEncoder::encode_word(std::string_view word, std::vector<Token>& tokens) const {
  if (const Token whole = find(word); whole != kNoToken) return tokens.push_back(whole);

  struct Piece {
    size_t start;
    uint32_t merged;  // the token that it makes with the next piece; kNoToken is the highest
  };
  std::vector<Piece> pieces;
  pieces.reserve(word.size() + 1);
  for (size_t at = 0; at < word.size();) {
    pieces.push_back({at, 0});
    const size_t length = first_character(word.substr(at));
    const bool whole =
        rule_ == PreTokenizer::kSentencePiece && find(word.substr(at, length)) != kNoToken;
    at += whole ? length : 1;
  }
  pieces.push_back({word.size(), 0});
  const auto token_of = [&](size_t first, size_t count) {
    if (first + count >= pieces.size()) return kNoToken;
    return find(
        word.substr(pieces[first].start, pieces[first + count].start - pieces[first].start));
  };
  for (size_t at = 0; at < pieces.size(); ++at) pieces[at].merged = token_of(at, 2);
  while (true) {
    const auto best = std::ranges::min_element(pieces, {}, &Piece::merged);
    if (static_cast<Token>(best->merged) == kNoToken) break;
    const size_t at = best - pieces.begin();
    pieces.erase(best + 1);
    pieces[at].merged = token_of(at, 2);
    if (at > 0) pieces[at - 1].merged = token_of(at - 1, 2);
  }
  for (size_t at = 0; at + 1 < pieces.size(); ++at) tokens.push_back(token_of(at, 1));
}

PrefixIndex::PrefixIndex(const Vocabulary& vocabulary, int tokens)
    : vocabulary_(vocabulary), sorted_(std::min(tokens, vocabulary.size())) {
  std::iota(sorted_.begin(), sorted_.end(), 0);
  std::ranges::sort(sorted_, {}, [&](Token token) { return vocabulary[token]; });
}

std::span<const Token> PrefixIndex::longer_than(std::string_view start) const {
  const auto first = std::ranges::partition_point(
      sorted_, [&](Token token) { return vocabulary_[token] <= start; });
  const auto last = std::partition_point(
      first, sorted_.end(), [&](Token token) { return vocabulary_[token].starts_with(start); });
  return {first, last};
}

}  // namespace kapitsa
