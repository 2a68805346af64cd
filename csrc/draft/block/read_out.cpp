#include "draft/block/read_out.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace kapitsa {

void offer_scores(const Block& block, const Expansion& expansion, int node, const Scores& scores,
                  float trust) {
  std::array<Token, kMostRanks> ids = {};
  std::ranges::transform(scores.tokens, ids.begin(),
                         [&](Token token) { return block.target_id(token); });
  expansion.offer(node,
                  {std::span(ids).first(scores.tokens.size()), scores.logits, scores.log_total},
                  block.choosable, trust);
}

void offer_among(const Block& block, const Expansion& expansion, int node,
                 std::span<const Token> tokens, std::span<const float> logits) {
  const float highest = std::ranges::max(logits);
  float total = 0;
  for (const float logit : logits) total += std::exp(logit - highest);
  offer_scores(block, expansion, node, {tokens, logits, highest + std::log(total)});
}

}  // namespace kapitsa
