// The sampler's short cuts give the token that the definition does.
#include "engine/sampler.h"

#include <algorithm>
#include <array>
#include <limits>

#include "harness.h"

namespace kapitsa::testing {
namespace {

// Sorts all tokens, filters them one by one, and takes the best score plus noise.
Token by_definition(std::span<const float> logits, const Sampling& sampling, int position) {
  const double highest = std::ranges::max(logits);
  std::vector<Scored> all(logits.size());
  for (Token token = 0; token < count_of(logits); ++token) {
    all[token] = {token, static_cast<float>((logits[token] - highest) / sampling.temperature)};
  }
  std::ranges::sort(all, {}, [](const Scored& one) { return std::pair(-one.score, one.token); });
  if (sampling.top_k > 0) all.resize(std::min(sampling.top_k, count_of(all)));
  double total = 0;
  for (const Scored& entry : all) total += std::exp(entry.score);

  const GumbelNoise noise(sampling.seed, position);
  const auto value = [&](const Scored& entry) { return entry.score + noise(entry.token); };
  Scored best = all[0];
  double above = 0;
  for (int at = 1; at < count_of(all); ++at) {
    above += std::exp(all[at - 1].score);
    const bool full = sampling.top_p < 1 && above >= sampling.top_p * total;
    if (full && all[at].score < all[at - 1].score) break;  // equal scores stay or go together
    if (std::exp(all[at].score) < sampling.min_p) break;
    if (value(all[at]) > value(best)) best = all[at];
  }
  return best.token;
}

template <typename T, size_t Count>
T one_of(Random& random, const T (&values)[Count]) {
  return values[random.below(Count)];
}

// Flat or peaked, and at times with many ties, or with most tokens masked.
std::vector<float> random_logits(Random& random) {
  std::vector<float> logits = random.floats(one_of(random, {1, 2, 63, 64, 65, 700, 3000}));
  const float spread = one_of(random, {0.0F, 0.3F, 2.0F, 8.0F});
  const bool ties = random.below(4) == 0;
  const bool masked = random.below(4) == 0;
  for (float& logit : logits) {
    logit = spread * (logit + random.between(-1, 1) + random.between(-1, 1));
    if (ties) logit = std::round(4 * logit) / 4;
    if (masked && &logit != &logits.back() && random.below(8) > 0) {
      logit = -std::numeric_limits<float>::infinity();
    }
  }
  return logits;
}

TEST(a_sampled_token_is_the_one_that_the_definition_gives) {
  Random random(1);
  for (int trial = 0; trial < 3000; ++trial) {
    const std::vector<float> logits = random_logits(random);
    Request request;
    Sampling& sampling = request.sampling;
    sampling.seed = trial;
    sampling.temperature = one_of(random, {1e-40, 0.05, 0.7, 1.0, 1.0, 3.0, 1e6});
    sampling.top_k = one_of(random, {0, 0, 0, 0, 1, 5, 40, 5000});
    sampling.top_p = one_of(random, {1.0, 0.9993, 0.9501, 0.7003, 0.3001, 0.0107});
    sampling.min_p = one_of(random, {0.0, 0.0, 0.02, 0.6});
    const Token token = Sampler(request).sample(logits, {}, trial % 7);
    CHECK(token == by_definition(logits, sampling, trial % 7), "trial ", trial);
  }
}

struct FixedMask final : Constraint {
  bool mask(std::span<uint32_t> allowed) override {
    std::ranges::copy(words, allowed.begin());
    return true;
  }
  void advance(Token /*token*/) override {}

  std::vector<uint32_t> words;
};

// The bits beyond the last token are arbitrary.
TEST(a_greedy_token_is_the_lowest_of_the_best_that_the_mask_allows) {
  Random random(5);
  for (int trial = 0; trial < 500; ++trial) {
    const std::vector<float> logits = random_logits(random);
    const auto mask = std::make_shared<FixedMask>();
    for (int first = 0; first < count_of(logits); first += 32) {
      const uint32_t some = 0x10001U * random.below(1 << 16);
      mask->words.push_back(one_of(random, {0U, ~0U, some}));
    }
    auto expected = static_cast<Token>(std::ranges::min_element(logits) - logits.begin());
    if (!std::isfinite(logits[expected])) continue;
    mask->words[expected / 32] |= 1U << expected % 32;
    for (Token token = count_of(logits) - 1; token >= 0; --token) {
      const bool allowed = (mask->words[token / 32] >> token % 32 & 1) != 0;
      if (allowed && logits[token] >= logits[expected]) expected = token;
    }
    Request request;
    request.sampling.temperature = 0;
    request.constraint = mask;
    CHECK(Sampler(request).sample(logits, {}, 0) == expected, "trial ", trial);
  }
}

// No estimate can tell on which side of the edge the second token is.
TEST(the_edge_of_the_nucleus_is_exact) {
  const std::array<float, 3> logits = {0, -0.5F, -1};
  const double first = 1 / (1 + std::exp(-0.5) + std::exp(-1));
  for (const double margin : {-1e-6, 1e-6}) {
    Request request;
    request.sampling.temperature = 1;
    request.sampling.top_p = first + margin;
    Sampler sampler(request);
    std::array<int, 3> counts = {};
    for (int position = 0; position < 200; ++position)
      ++counts[sampler.sample(logits, {}, position)];
    CHECK((counts[1] > 0) == (margin > 0) && counts[2] == 0, counts[1], " with a margin of ",
          margin);
  }
}

TEST(estimated_weights_are_well_within_their_stated_error) {
  Random random(2);
  LogitBlocks blocks;
  for (int trial = 0; trial < 2000; ++trial) {
    std::vector<float> logits(LogitBlocks::kTokens + 1, random.between(-40, 0));
    logits[0] = 0;
    blocks.read(logits, 1);
    blocks.estimate_weights();
    CHECK_NEAR(blocks.heaviest(1) / std::exp(logits[1]), 1, LogitBlocks::kError / 5, logits[1]);
  }
}

}  // namespace
}  // namespace kapitsa::testing
