#include "draft/suffix_index.h"

#include <algorithm>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int kPlacesTried = 24;

}  // namespace

void SuffixIndex::extend(std::span<const Token> tokens) {
  for (int kind = 0; kind < count_of(kOrders); ++kind) {
    auto& [newest, earlier] = chains_[kind];
    for (int position = count_of(earlier); position < count_of(tokens); ++position) {
      earlier.push_back(0);
      if (position < kOrders[kind]) continue;
      int& head = newest[hash_ending(tokens.first(position), kOrders[kind]) % kBuckets];
      earlier[position] = head;
      head = position;
    }
  }
}

void SuffixIndex::find(std::span<const Token> tokens, std::span<const Token> ending,
                       std::vector<Match>& matches) const {
  matches.clear();
  for (int kind = 0; kind < count_of(kOrders) && matches.empty(); ++kind) {
    if (count_of(ending) < kOrders[kind]) continue;
    const auto& [newest, earlier] = chains_[kind];
    int position = newest[hash_ending(ending, kOrders[kind]) % kBuckets];
    for (int tried = 0; position > 0 && tried < kPlacesTried; ++tried) {
      const int most = std::min({kLongestMatch, position, count_of(ending)});
      int length = 0;
      while (length < most && tokens[position - 1 - length] == ending.rbegin()[length]) ++length;
      if (length >= kOrders[kind]) matches.push_back({tokens[position], length});
      position = earlier[position];
    }
  }
}

}  // namespace kapitsa
