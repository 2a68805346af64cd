#include "draft/text/text_encoder.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <numeric>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr size_t kLongestTag = 32;

uint32_t hash_of(std::string_view bytes) {
  return static_cast<uint32_t>(std::hash<std::string_view>()(bytes));
}

}  // namespace

// Of two tokens with the same bytes, the earlier is the byte fallback.
TextEncoder::TextEncoder(const Vocabulary& vocabulary, int tokens)
    : vocabulary_(vocabulary),
      rule_(guess_pre_tokenizer(vocabulary)),
      slots_(std::bit_ceil(size_t{2} * vocabulary.size())) {
  for (Token token = 0; token < std::min(tokens, vocabulary.size()); ++token) {
    const std::string_view text = vocabulary[token];
    if (const uint32_t hash = hash_of(text); !text.empty())
      slots_[place_of(text, hash)] = {hash, token};
  }
}

size_t TextEncoder::place_of(std::string_view bytes, uint32_t hash) const {
  for (size_t place = hash;; ++place) {
    place &= slots_.size() - 1;
    const Slot& slot = slots_[place];
    if (slot.token == kNoToken || (slot.hash == hash && vocabulary_[slot.token] == bytes))
      return place;
  }
}

Token TextEncoder::find(std::string_view bytes) const {
  return slots_[place_of(bytes, hash_of(bytes))].token;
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
    : vocabulary_(vocabulary),
      sorted_(std::min(tokens, vocabulary.size())),
      extensions_(vocabulary.size()) {
  std::iota(sorted_.begin(), sorted_.end(), 0);
  std::ranges::sort(sorted_, {}, [&](Token token) { return vocabulary[token]; });
  for (int place = count_of(sorted_) - 1; place >= 0; --place) {
    const std::string_view bytes = vocabulary[sorted_[place]];
    int end = place + 1;
    while (end < count_of(sorted_) && vocabulary[sorted_[end]].starts_with(bytes)) {
      end = extensions_[sorted_[end]].second;
    }
    extensions_[sorted_[place]] = {place + 1, end};
  }
}

std::span<const Token> PrefixIndex::longer_than(std::string_view start, Token first) const {
  std::span<const Token> among = sorted_;
  if (!vocabulary_[first].empty()) {
    const auto [begin, end] = extensions_[first];
    among = among.subspan(begin, end - begin);
  }
  const auto from =
      std::ranges::partition_point(among, [&](Token token) { return vocabulary_[token] <= start; });
  const auto to = std::partition_point(
      from, among.end(), [&](Token token) { return vocabulary_[token].starts_with(start); });
  return {from, to};
}

}  // namespace kapitsa
