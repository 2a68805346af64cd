// Random numbers that are a function of a key, so that the order of drawing cannot matter.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numbers>

#include "base/mix.h"

namespace kapitsa {

// Strictly between 0 and 1.
constexpr double uniform(uint64_t key, uint64_t value) {
  return (static_cast<double>(mix(key, value) >> 12) + 0.5) * 0x1p-52;
}

// Mixed with a seed, these keep the ratio rule's draws apart from each other and from the noise.
inline constexpr uint64_t kProposalKey = 1;
inline constexpr uint64_t kJudgeKey = 2;

// Gumbel noise for every token at one position. Changing it changes the text of every seed.
class GumbelNoise {
 public:
  GumbelNoise(uint64_t seed, int64_t position) : key_(noise_key(seed, position)) {}

  double operator()(int32_t token) const { return -std::log(-std::log(uniform(key_, token))); }

  // An upper bound that takes no logarithm, from -log(-log u) <= -log(1 - u).
  double bound(int32_t token) const {
    return (std::countl_one(mix(key_, token)) + 1) * std::numbers::ln2;
  }

  // Calls visit(token) for each token of the range whose noise is at least -log(limit), and for a
  // few others. It takes no logarithm either, since those tokens have 1 - u <= limit.
  template <typename Visit>
  void for_each_lucky(int32_t first, int32_t end, double limit, const Visit& visit) const {
    const uint64_t least = limit < 1 ? ~(static_cast<uint64_t>(limit * 0x1p52) << 12 | 0xFFF) : 0;
    for (int64_t token = first; token < end; ++token) {
      if (mix(key_, token) >= least) [[unlikely]] {
        visit(static_cast<int32_t>(token));
      }
    }
  }

 private:
  uint64_t key_;
};

// Finds the token with the greatest score + noise, which is a sample from the scores' softmax.
class GumbelRace {
 public:
  explicit GumbelRace(GumbelNoise noise) : noise_(noise) {}

  void enter(int32_t token, float score) {
    if (score + noise_.bound(token) < best_) return;
    if (const double value = score + noise_(token); value > best_) {
      best_ = value;
      winner_ = token;
      score_ = score;
    }
  }

  int32_t winner() const { return winner_; }  // -1 if no score was a number
  float winning_score() const { return score_; }

 private:
  GumbelNoise noise_;
  double best_ = -std::numeric_limits<double>::infinity();
  int32_t winner_ = -1;
  float score_ = 0;
};

}  // namespace kapitsa
