#include "draft/text/transcript.h"

#include <algorithm>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int kMostWaitingTokens = 6;  // of a long word: each is a row in every round's first step
constexpr int kWindowsPerOpening = 32;

}  // namespace

// The prompt may end inside a word too.
int Transcript::restart(std::span<const Token> prompt) {
  last_word_ = prompt.size() > 1 ? encoder_->bytes(prompt.back()) : "";
  if (!last_word_.empty()) prompt = prompt.first(prompt.size() - 1);
  const auto common = std::ranges::mismatch(all_, prompt).in1 - all_.begin();
  if (common < dropped_ + window_ / 2) dropped_ = 0;
  all_.assign(prompt.begin(), prompt.end());
  return show();
}

int Transcript::append(std::string_view bytes) {
  last_word_ += bytes;
  std::string_view rest = last_word_;
  while (!rest.empty() && encoder_->word(rest) < rest.size()) {
    const size_t length = encoder_->word(rest);
    encoder_->encode_word(rest.substr(0, length), all_);
    rest.remove_prefix(length);
  }
  std::erase(all_, kNoToken);

  // A draft needs one final token to start from.
  std::vector<Token> waiting;
  encoder_->encode(rest, waiting);
  last_word_.clear();
  for (int at = 0; at < count_of(waiting); ++at) {
    if (all_.empty() || count_of(waiting) - at > kMostWaitingTokens) {
      all_.push_back(waiting[at]);
    } else {
      last_word_ += encoder_->bytes(waiting[at]);
    }
  }
  return show();
}

void Transcript::save(ByteWriter& writer) const {
  writer.put_list<Token>(all_);
  writer.put(dropped_);
  writer.put_list<Token>(visible_);
  writer.put_text(last_word_);
}

void Transcript::load(ByteReader& reader) {
  all_ = reader.get_list<Token>();
  dropped_ = reader.get<int>();
  visible_ = reader.get_list<Token>();
  last_word_ = reader.get_text();
}

// The window moves by half of its size at a time, since all that stays must be read again.
int Transcript::show() {
  if (count_of(all_) - dropped_ > window_) dropped_ = count_of(all_) - (window_ + 1) / 2;
  const int opening = dropped_ > 0 ? window_ / kWindowsPerOpening : 0;
  std::vector<Token> visible(all_.begin(), all_.begin() + opening);
  visible.insert(visible.end(), all_.begin() + opening + dropped_, all_.end());
  const auto kept = std::ranges::mismatch(visible_, visible).in1 - visible_.begin();
  visible_ = std::move(visible);
  return static_cast<int>(kept);
}

}  // namespace kapitsa
