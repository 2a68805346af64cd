#pragma once

#include <span>
#include <vector>

#include "model/decoder.h"

namespace kapitsa {

// Collects the new rows of several sequences' draft trees, so that one pass runs them all.
class SharedPass {
 public:
  // Where one sequence's rows are among the logits of the pass.
  struct Share {
    int first = 0;
    int count = 0;

    Logits of(const Logits& logits) const { return logits.part(first, count); }
  };

  // The last `wanted` of the segment's rows need logits.
  Share add(const Segment& segment, int wanted) {
    segments_.push_back(segment);
    const std::span<const Token> tokens = segment.tree_tokens();
    tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
    for (int row = rows() - wanted; row < rows(); ++row) wanted_.push_back(row);
    return {count_of(wanted_) - wanted, wanted};
  }

  bool empty() const { return segments_.empty(); }
  int rows() const { return count_of(tokens_); }
  std::span<const Segment> segments() const { return segments_; }
  std::span<const Token> tokens() const { return tokens_; }

  // `scored` is as Wanted::tokens.
  Wanted wanted(int scored) const {
    const int last = rows() - wanted_.front();
    const bool gaps = last > count_of(wanted_);
    return {.rows = last, .tokens = scored, .only = gaps ? wanted_ : std::span<const int>()};
  }

 private:
  std::vector<Segment> segments_;
  std::vector<Token> tokens_;
  std::vector<int> wanted_;
};

}  // namespace kapitsa
