#include "draft/past_replies.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int64_t kPastTokens = 1 << 18;
constexpr int kPastBuckets = 1 << 16;
constexpr int kShortestMatch = 3;
constexpr int kRepliesTried = 24;

size_t bucket_of(uint64_t scope, std::span<const Token> ending) {
  return mix(scope, hash_ending(ending, kShortestMatch)) % kPastBuckets;
}

}  // namespace

PastReplies::PastReplies() : newest_(kPastBuckets) { slots_.reserve(kPastTokens); }

const PastReplies::Slot& PastReplies::slot(int64_t position) const {
  return slots_[(position - 1) % kPastTokens];
}

int64_t PastReplies::oldest() const { return std::max<int64_t>(1, next_ - kPastTokens); }

void PastReplies::add(uint64_t scope, std::span<const Token> tokens, int start) {
  const int first = std::max(0, start - SuffixIndex::kLongestMatch);
  for (int at = first; at < count_of(tokens); ++at, ++next_) {
    Slot added = {scope, 0, tokens[at], std::min(at - first, SuffixIndex::kLongestMatch)};
    if (at >= std::max(start, kShortestMatch)) {
      added.earlier = std::exchange(newest_[bucket_of(scope, tokens.first(at))], next_);
    }
    if (next_ <= kPastTokens) slots_.emplace_back();
    slots_[(next_ - 1) % kPastTokens] = added;
  }
}

void PastReplies::find(uint64_t scope, std::span<const Token> ending,
                       std::vector<SuffixIndex::Match>& matches) const {
  if (count_of(ending) < kShortestMatch) return;
  int64_t position = newest_[bucket_of(scope, ending)];
  for (int tried = 0; position >= oldest() && tried < kRepliesTried; ++tried) {
    const Slot& found = slot(position);
    const auto most = std::min<int64_t>({found.behind, position - oldest(), count_of(ending)});
    int length = 0;
    while (length < most && slot(position - 1 - length).token == ending.rbegin()[length]) ++length;
    if (found.scope == scope && length >= kShortestMatch) {
      matches.push_back({found.token, length});
    }
    position = found.earlier;
  }
}

}  // namespace kapitsa
