#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/check.h"
#include "base/numbers.h"
#include "base/random.h"

namespace kapitsa {
namespace {

// The noise lies between -3.7 and 36.8, so a token this far below the best one can never win.
constexpr double kHopeless = -41;
// Scores below this add less than a part in a million to the total of any real vocabulary.
constexpr float kWeightless = -27;

}  // namespace

Sampler::Sampler(const Sampling& settings, std::span<const Token> prompt) : settings_(settings) {
  if (settings_.repetition_penalty == 1) return;
  for (const Token token : prompt) uses_.emplace(token, 0);
}

bool Sampler::penalizing() const {
  return settings_.repetition_penalty != 1 || settings_.presence_penalty != 0 ||
         settings_.frequency_penalty != 0;
}

float Sampler::penalized(float logit, int uses) const {
  const double repetition = settings_.repetition_penalty;
  const double scaled = logit > 0 ? logit / repetition : logit * repetition;
  const double presence = uses > 0 ? settings_.presence_penalty : 0;
  return static_cast<float>(scaled - presence - uses * settings_.frequency_penalty);
}

float Sampler::steer(Token token, float logit, int position) const {
  if (const auto used = uses_.find(token); used != uses_.end()) {
    logit = penalized(logit, used->second);
  }
  if (settings_.temperature == 0) return logit;
  const GumbelNoise noise(settings_.seed, position);
  return logit + static_cast<float>(settings_.temperature * noise(token));
}

Token Sampler::sample(std::span<const float> logits, const TopChoices& top, int position) {
  require(std::isfinite(top.log_total), "the model's logits for position ", position,
          " are not finite");
  if (!penalizing()) return settings_.temperature == 0 ? top.token[0] : draw(logits, position);

  adjusted_.assign(logits.begin(), logits.end());
  for (const auto& [token, uses] : uses_) {
    if (token < count_of(logits)) adjusted_[token] = penalized(logits[token], uses);
  }
  const Token token =
      settings_.temperature == 0
          ? static_cast<Token>(std::ranges::max_element(adjusted_) - adjusted_.begin())
          : draw(adjusted_, position);
  ++uses_[token];
  return token;
}

// Sorts the best to the front and drops the rest. Ties go to the lowest token.
void Sampler::keep_best(int count) {
  const auto end = pool_.begin() + std::min(count, count_of(pool_));
  std::ranges::partial_sort(pool_, end, [](const Scored& a, const Scored& b) {
    return a.score != b.score ? a.score > b.score : a.token < b.token;
  });
  pool_.erase(end, pool_.end());
}

Token Sampler::draw(std::span<const float> logits, int position) {
  const double highest = std::ranges::max(logits);
  pool_.clear();
  for (Token token = 0; token < count_of(logits); ++token) {
    const double gap = logits[token] - highest;
    if (gap < kHopeless * settings_.temperature) continue;
    pool_.push_back({token, static_cast<float>(gap / settings_.temperature)});
  }
  if (settings_.top_k > 0) keep_best(settings_.top_k);

  const auto weight_above = [this](float floor) {
    double sum = 0;
    for (const Scored& entry : pool_) sum += entry.score > floor ? std::exp(entry.score) : 0;
    return sum;
  };
  const double nucleus = settings_.top_p < 1 ? settings_.top_p * weight_above(kWeightless) : 0;
  if (settings_.min_p > 0) {
    const double floor = std::log(settings_.min_p);
    std::erase_if(pool_, [floor](const Scored& entry) { return entry.score < floor; });
  }

  // A token is in the nucleus if the better ones do not fill it. Testing only the winner saves the
  // sort: if it is out, so is everything below it, and the winner of the rest is tested in turn.
  const GumbelNoise noise(settings_.seed, position);
  while (true) {
    Scored winner = {};
    double best = -std::numeric_limits<double>::infinity();
    for (const Scored& entry : pool_) {
      if (entry.score + noise.bound(entry.token) < best) continue;
      if (const double value = entry.score + noise(entry.token); value > best) {
        best = value;
        winner = entry;
      }
    }
    if (settings_.top_p == 1 || weight_above(winner.score) < nucleus) return winner.token;
    std::erase_if(pool_, [&](const Scored& entry) { return entry.score <= winner.score; });
  }
}

TokenLogprob Sampler::report(std::span<const float> logits, const TopChoices& top, Token chosen,
                             int alternatives) {
  TokenLogprob report = {.logprob = logits[chosen] - top.log_total, .top = {}};
  const bool within_top = alternatives <= kTopChoices && top.token[kTopChoices - 1] != kNoToken;
  pool_.clear();
  if (within_top) {
    for (const Token token : top.token) pool_.push_back({token, logits[token]});
  } else {
    for (Token token = 0; token < count_of(logits); ++token)
      pool_.push_back({token, logits[token]});
  }
  keep_best(alternatives);
  for (const auto [token, logit] : pool_) report.top.emplace_back(token, logit - top.log_total);
  return report;
}

}  // namespace kapitsa
