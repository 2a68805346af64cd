#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "kflash/tree.h"
#include "model/decoder.h"

namespace kapitsa {

// The rows that a drafter has run in this round, in its own tokens, with their logits. The final
// tokens that it had not read yet are a trunk, whose last row is the root of all guesses.
class ScoredTree {
 public:
  const KfTree& tree() const { return tree_; }
  int root() const { return root_; }
  int child(int row, Token token) const { return kf_child(tree_, row, token); }

  void clear() { tree_.rows = 0; }
  void restart(std::span<const Token> trunk) {
    clear();
    for (const Token token : trunk) add_row(tree_, token, tree_.rows - 1);
    root_ = scored_ = tree_.rows - 1;
  }

  // Adds the rows that these tokens lack below the root. Returns the last, or -1 if it is full.
  int insert(std::span<const Token> tokens) {
    int row = root_;
    for (const Token token : tokens) {
      const int known = child(row, token);
      if (known < 0 && tree_.rows == kMaxTreeRows) return -1;
      row = known >= 0 ? known : add_row(tree_, token, row);
    }
    return row;
  }

  // The rows at the end that need logits, and those of a finished pass, which must last the round.
  int unscored() const { return tree_.rows - scored_; }
  void keep(const Logits& logits) {
    for (int at = 0; scored_ < tree_.rows; ++at, ++scored_) {
      logits_[scored_] = logits[at];
      top_[scored_] = logits.top[at];
    }
  }

  // Of the path from the root.
  float log_probability(int row) const {
    float sum = 0;
    for (; row != root_; row = tree_.parent[row])
      sum += log_probability(tree_.parent[row], tree_.token[row]);
    return sum;
  }

  const TopChoices& top(int row) const { return top_[row]; }

  // Of the token that follows a row. One that was not scored is a rare one.
  float log_probability(int row, Token token) const {
    const std::span<const float> logits = logits_[row];
    return token < count_of(logits) ? logits[token] - top_[row].log_total : kRare;
  }

 private:
  static constexpr float kRare = -16;

  KfTree tree_ = {};
  int root_ = -1;
  int scored_ = 0;
  std::array<TopChoices, kMaxTreeRows> top_ = {};
  std::array<std::span<const float>, kMaxTreeRows> logits_ = {};
};

}  // namespace kapitsa
