#include "draft/drafter.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"

namespace kapitsa {

std::array<float, kMostRanks> Steering::probabilities(const Scores& scores, int position) const {
  std::array<float, kMostRanks> result = {};
  const std::span<float> steered = std::span(result).first(scores.tokens.size());
  const float least = cutoff(scores);
  float covered = 0;
  for (int place = 0; place < count_of(steered); ++place) {
    const Token token = scores.tokens[place];
    steered[place] = token != kNoToken ? steer(token, scores.logits[place], position) : -kHugeLogit;
    if (scores.logits[place] < least) steered[place] -= kFilteredOut;
    covered += std::exp(scores.logits[place] - scores.log_total);
  }
  const float highest = std::ranges::max(steered);
  float total = 0;
  for (float& score : steered) {
    score = std::exp(score - highest);
    total += score;
  }
  const float scale = std::min(covered, 1.0F) / total;
  if (!std::isfinite(scale)) return {};  // a drafter whose logits overflowed has no opinion
  for (float& score : steered) score *= scale;
  return result;
}

void Expansion::offer(int parent, const Scores& scores, int vocabulary, float trust) const {
  const auto probabilities = steering.probabilities(scores, child_position(parent));
  for (int place = 0; place < count_of(scores.tokens); ++place) {
    const Token token = scores.tokens[place];
    if (token != kNoToken && token < vocabulary) {
      candidates.offer(parent, token, drafter, probabilities[place], trust);
    }
  }
}

}  // namespace kapitsa
