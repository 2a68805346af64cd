#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "base/random.h"
#include "kapitsa/tree.h"

namespace kapitsa {

// A hash of the last `order` tokens.
inline uint64_t hash_ending(std::span<const Token> tokens, int order) {
  uint64_t hash = order;
  for (const Token token : tokens.last(order)) hash = mix(hash, token);
  return hash;
}

// Finds earlier places in a sequence that end as a given text does. It takes 12 bytes a token, and
// a search takes the same time however long the sequence is.
class SuffixIndex {
 public:
  static constexpr int kLongestMatch = 32;

  struct Match {
    Token next;  // what followed there
    int length;
  };

  // Indexes the tokens that have been appended since the last call.
  void extend(std::span<const Token> tokens);

  // The most recent matches of the longest kind that has any.
  void find(std::span<const Token> tokens, std::span<const Token> ending,
            std::vector<Match>& matches) const;

 private:
  static constexpr std::array<int, 3> kOrders = {4, 2, 1};
  static constexpr int kBuckets = 1 << 14;

  // For each order, lists of positions by the hash of the tokens before them, newest first.
  // Position 0 ends a list.
  struct Chains {
    std::vector<int> newest = std::vector<int>(kBuckets);
    std::vector<int> earlier;
  };
  std::array<Chains, kOrders.size()> chains_;
};

}  // namespace kapitsa
