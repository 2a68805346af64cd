#pragma once

#include <span>
#include <vector>

#include "kapitsa/tree.h"

namespace kapitsa {

// A row of logits in blocks of consecutive tokens. The highest logit of a block tells the sampler
// whether it need look at the others at all. It keeps its memory from row to row.
class LogitBlocks {
 public:
  static constexpr int kTokens = 64;
  // An estimated weight, or a sum of them, is well within this share of the true value.
  static constexpr double kError = 1e-3;

  // The logits must outlast their use here.
  void read(std::span<const float> logits, double temperature);

  // A token's score is the logarithm of its weight, and the best token's is 0.
  float score(float logit) const { return static_cast<float>((logit - highest_) / temperature_); }

  Token best() const;  // the lowest, if several tie

  // A score that at least `count` tokens reach.
  float score_reached_by(int count) const;

  // Calls visit(token, logit) for the tokens of every block in which some score is at least
  // `floor`.
  template <typename Visit>
  void for_each_near(float floor, const Visit& visit) const {
    for (int block = 0; block < blocks(); ++block) {
      if (score(maxima_[block]) < floor) continue;
      for (Token token = block * kTokens; token < end_of(block); ++token) {
        visit(token, logits_[token]);
      }
    }
  }

  // Estimates every token's weight, for the calls below, and returns their sum.
  double estimate_weights();
  double weight_above(double least) const;  // the sum of the weights that exceed this one
  float heaviest(int block) const { return heaviest_[block]; }

  double highest() const { return highest_; }
  int blocks() const { return static_cast<int>(maxima_.size()); }
  Token end_of(int block) const;

 private:
  const float* values_of(int block) const;

  std::span<const float> logits_;
  double temperature_ = 1;
  double highest_ = 0;
  std::vector<float> last_block_;  // padded to its full length
  std::vector<float> maxima_;      // these two for each block
  std::vector<float> heaviest_;
  std::vector<float> weights_;
};

}  // namespace kapitsa
