#include "draft/text/pre_tokenizer.h"

#include <algorithm>
#include <array>
#include <bit>

namespace kapitsa {
namespace {

constexpr size_t kLongestWord = 128;  // merging takes time by the square of this
constexpr size_t kGpt4Digits = 3;

enum class Kind : uint8_t { kLetter, kDigit, kMark, kSpace, kNewline, kPartial, kEnd };

bool continues(char byte) { return (static_cast<uint8_t>(byte) & 0xC0) == 0x80; }

Kind kind_of(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) {
    return code >= first && code <= last;
  };
  if (code == '\n' || code == '\r') return Kind::kNewline;
  if (code == ' ' || within('\t', '\f') || code == 0xA0 || within(0x2000, 0x200A) ||
      within(0x2028, 0x2029) || code == 0x202F || code == 0x3000) {
    return Kind::kSpace;
  }
  if (within('0', '9') || within(0xFF10, 0xFF19)) return Kind::kDigit;
  if (within('a', 'z') || within('A', 'Z')) return Kind::kLetter;
  const bool mark = code < 0xC0 || code == 0xD7 || code == 0xF7 || within(0x2000, 0x2BFF) ||
                    within(0x3001, 0x303F) || within(0xFE00, 0xFF20) || within(0x1F000, 0x1FFFF);
  return mark ? Kind::kMark : Kind::kLetter;
}

// Reads a text character by character.
class Cursor {
 public:
  explicit Cursor(std::string_view text) : text_(text) {}

  size_t position() const { return at_; }
  std::string_view rest() const { return text_.substr(at_); }
  void advance() { at_ += first_character(rest()); }

  Kind kind() const {
    if (at_ == text_.size()) return Kind::kEnd;
    const auto lead = static_cast<uint8_t>(text_[at_]);
    const auto bytes = static_cast<size_t>(std::countl_one(lead));
    if (bytes == 0) return kind_of(lead);
    if (bytes == 1 || first_character(rest()) != bytes) return Kind::kPartial;
    char32_t code = lead & (0x7FU >> bytes);
    for (const char byte : rest().substr(1, bytes - 1)) code = code << 6 | (byte & 0x3F);
    return kind_of(code);
  }

  Kind next_kind() const {
    Cursor next = *this;
    next.advance();
    return next.kind();
  }

  // A part of a character may be of any kind.
  void skip(Kind wanted) {
    while (kind() == wanted || kind() == Kind::kPartial) advance();
  }

 private:
  std::string_view text_;
  size_t at_ = 0;
};

bool blank(Kind kind) { return kind == Kind::kSpace || kind == Kind::kNewline; }

// The last blank of a run is left to the word after it.
size_t blank_word(PreTokenizer rule, Cursor cursor) {
  size_t last = 0;
  size_t line_end = 0;
  while (blank(cursor.kind())) {
    last = cursor.position();
    if (cursor.kind() == Kind::kNewline) line_end = last + 1;
    cursor.advance();
  }
  if (rule == PreTokenizer::kGpt4 && line_end > 0) return line_end;
  const bool whole = last == 0 || cursor.kind() == Kind::kEnd ||
                     (rule == PreTokenizer::kGpt2LoneDigits && cursor.kind() == Kind::kDigit);
  return whole ? cursor.position() : last;
}

size_t byte_level_word(PreTokenizer rule, std::string_view text) {
  for (const std::string_view ending : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (text.starts_with(ending)) return ending.size();
  }
  const bool cl100k = rule == PreTokenizer::kGpt4;
  Cursor cursor(text);
  const Kind first = cursor.kind();
  const Kind second = cursor.next_kind();
  const bool spaced = text[0] == ' ' && !blank(second) && second != Kind::kEnd &&
                      (second != Kind::kDigit || rule == PreTokenizer::kGpt2);
  const bool led =
      cl100k && (first == Kind::kMark || first == Kind::kSpace) && second == Kind::kLetter;
  if (spaced || led) cursor.advance();
  if (blank(cursor.kind())) return blank_word(rule, cursor);

  if (cursor.kind() == Kind::kDigit) {
    const size_t most = rule == PreTokenizer::kGpt2 ? text.size() : cl100k ? kGpt4Digits : 1;
    for (size_t count = 0; count < most && cursor.kind() == Kind::kDigit; ++count) cursor.advance();
    return cursor.position();
  }
  cursor.skip(Kind::kPartial);
  const Kind kind = cursor.kind();
  if (kind == Kind::kLetter || kind == Kind::kMark) cursor.skip(kind);
  if (cl100k && kind != Kind::kLetter) cursor.skip(Kind::kNewline);
  return cursor.position();
}

}  // namespace

size_t first_character(std::string_view text) {
  const size_t most = std::clamp(std::countl_one(static_cast<uint8_t>(text[0])), 1, 4);
  size_t bytes = 1;
  while (bytes < std::min(most, text.size()) && continues(text[bytes])) ++bytes;
  return bytes;
}

size_t first_word(PreTokenizer rule, std::string_view text) {
  text = text.substr(0, kLongestWord);
  if (rule != PreTokenizer::kSentencePiece) return byte_level_word(rule, text);
  return std::min(text.size(), text.find(' ', text.find_first_not_of(' ')));
}

// A byte-level vocabulary has one token for a byte at most, and has those that are no character.
// One with byte fallback has two for a letter.
PreTokenizer guess_pre_tokenizer(const Vocabulary& vocabulary) {
  constexpr std::array kRules = {PreTokenizer::kGpt2LoneDigits, PreTokenizer::kGpt2,
                                 PreTokenizer::kGpt4};
  std::array<int, kRules.size()> cut = {};
  int letters = 0;
  bool has_bytes = false;
  for (Token token = 0; token < vocabulary.size(); ++token) {
    const std::string_view bytes = vocabulary[token];
    if (bytes.empty()) continue;
    letters += bytes == "e" ? 1 : 0;
    has_bytes = has_bytes || bytes == "\x80";
    for (size_t at = 0; at < kRules.size(); ++at) {
      cut[at] += first_word(kRules[at], bytes) < bytes.size() ? 1 : 0;
    }
  }
  if (letters > 1 || !has_bytes) return PreTokenizer::kSentencePiece;
  return kRules[std::ranges::min_element(cut) - cut.begin()];
}

}  // namespace kapitsa
