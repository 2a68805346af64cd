#include "draft/drafter.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace kapitsa {

std::array<float, kTopChoices> Steering::probabilities(const TopChoices& top, int position) const {
  std::array<float, kTopChoices> scores = {};
  float covered = 0;
  for (int place = 0; place < kTopChoices; ++place) {
    const bool filled = top.token[place] != kNoToken;
    scores[place] = filled ? steer(top.token[place], top.logit[place], position)
                           : std::numeric_limits<float>::lowest();
    covered += std::exp(top.logit[place] - top.log_total);
  }
  const float highest = std::ranges::max(scores);
  float total = 0;
  for (float& score : scores) {
    score = std::exp(score - highest);
    total += score;
  }
  const float scale = std::min(covered, 1.0F) / total;
  if (!std::isfinite(scale)) return {};  // a drafter whose logits overflowed has no opinion
  for (float& score : scores) score *= scale;
  return scores;
}

}  // namespace kapitsa
