#include "engine/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <utility>

#include "base/check.h"
#include "base/numbers.h"

namespace kapitsa {
namespace {

// The noise lies between -3.7 and 36.8, so a token this far below the best one can never win.
constexpr double kHopeless = -41;
// Scores below this add less than a part in a million to the total of any real vocabulary.
constexpr float kWeightless = -27;
constexpr float kForbidden = -std::numeric_limits<float>::infinity();
// The shortlist's bar lies this far below the logarithm of the total weight that is drawn from. The
// winner's score plus noise falls below that bar about once in 500 million draws.
constexpr double kShortlistMargin = 3;
constexpr double kColdestEstimate = 1e-30;  // a lower temperature's inverse overflows a float

// A grammar usually allows nearly all tokens or nearly none, so most words need no look at a bit.
void apply_mask(std::span<const uint32_t> allowed, std::span<float> logits) {
  for (const uint32_t word : allowed) {
    const std::span<float> own = logits.first(std::min<size_t>(32, logits.size()));
    logits = logits.subspan(own.size());
    if (word == 0) {
      std::ranges::fill(own, kForbidden);
      continue;
    }
    for (uint32_t rest = ~word; rest != 0; rest &= rest - 1) {
      if (const int bit = std::countr_zero(rest); bit < count_of(own)) own[bit] = kForbidden;
    }
  }
}

}  // namespace

Sampler::Sampler(const Request& request)
    : settings_(request.sampling),
      full_draws_(request.full_draws),
      constraint_(request.constraint),
      first_ending_(std::ssize(request.prompt) + request.min_tokens) {
  if (request.min_tokens > 0) {
    endings_ = request.stop_token_ids;
    endings_.insert(request.end_tokens.begin(), request.end_tokens.end());
    for (const auto& [token, text] : request.special_stops) endings_.insert(token);
  }
  if (settings_.repetition_penalty == 1) return;
  for (const Token token : request.prompt) uses_.emplace(token, 0);
}

std::optional<Draw> Sampler::plain_draw(int position, int choices) const {
  if (!settings_.logit_bias.empty() || !endings_.empty() || constraint_ || settings_.by_ratio()) {
    return std::nullopt;
  }
  const bool greedy = settings_.temperature == 0;
  const bool filtered = settings_.top_k > 0 || settings_.top_p < 1 || settings_.min_p > 0;
  const bool can_filter = settings_.top_k > 0 && settings_.top_k <= kMostRanks;
  const bool suits = full_draws_ ? greedy || !filtered || can_filter : greedy && !penalizing();
  if (!suits) return std::nullopt;
  return draw_at(position, choices);
}

std::optional<Draw> Sampler::likely_draw(int position) const {
  if (settings_.by_ratio()) return std::nullopt;
  return draw_at(position, kTopChoices);
}

Draw Sampler::draw_at(int position, int choices) const {
  Draw draw = {settings_.temperature, settings_.seed, position, choices};
  if (full_draws_) {
    draw.top_k = settings_.top_k;
    draw.top_p = settings_.top_p;
    draw.min_p = settings_.min_p;
    draw.penalties = {settings_.repetition_penalty, settings_.presence_penalty,
                      settings_.frequency_penalty};
    for (const auto& [token, uses] : uses_) draw.penalties.used.push_back({token, uses});
  }
  return draw;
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
  if (position < first_ending_ && endings_.contains(token)) return -kHugeLogit;
  if (const auto bias = settings_.logit_bias.find(token); bias != settings_.logit_bias.end()) {
    logit += static_cast<float>(bias->second);
  }
  if (const auto used = uses_.find(token); used != uses_.end()) {
    logit = penalized(logit, used->second);
  }
  if (settings_.temperature == 0) return logit;
  if (settings_.ratio_rule) return static_cast<float>(logit / settings_.temperature);
  const GumbelNoise noise(settings_.seed, position);
  return logit + static_cast<float>(settings_.temperature * noise(token));
}

float Sampler::cutoff(const Scores& scores) const {
  if (settings_.temperature == 0) return -kHugeLogit;
  std::array<float, kMostRanks> memory = {};
  const std::span<float> logits = std::span(memory).first(scores.logits.size());
  std::ranges::transform(scores.logits, logits.begin(),
                         [](float logit) { return std::isnan(logit) ? -kHugeLogit : logit; });
  std::ranges::sort(logits, std::greater());
  const auto weight = [&](float logit) {
    return std::exp((logit - logits[0]) / settings_.temperature);
  };
  double total = 0;
  for (const float logit : logits) total += weight(logit);
  double above = weight(logits[0]);
  for (int rank = 1; rank < count_of(logits); above += weight(logits[rank++])) {
    const bool beyond_nucleus = settings_.top_p < 1 && above >= settings_.top_p * total;
    if (rank == settings_.top_k || beyond_nucleus || weight(logits[rank]) < settings_.min_p) {
      return logits[rank - 1];
    }
  }
  return -kHugeLogit;
}

// Fills adjusted_, unless there is nothing to adjust.
bool Sampler::adjust(std::span<const float> logits, int position) {
  if (constraint_) allowed_.assign(ceil_div(count_of(logits), 32), 0);
  const bool masked = constraint_ && constraint_->mask(allowed_);
  const bool early = position < first_ending_;
  if (!masked && !early && !penalizing() && settings_.logit_bias.empty()) return false;

  adjusted_.assign(logits.begin(), logits.end());
  for (const auto& [token, bias] : settings_.logit_bias) {
    if (token < count_of(logits)) adjusted_[token] += static_cast<float>(bias);
  }
  for (const auto& [token, uses] : uses_) {
    if (token < count_of(logits)) adjusted_[token] = penalized(adjusted_[token], uses);
  }
  if (masked) {
    apply_mask(allowed_, adjusted_);
    require(std::ranges::any_of(adjusted_, [](float logit) { return logit > kForbidden; }),
            "the constraint allows no token at position ", position);
  }
  if (early) forbid_endings();
  return true;
}

// Enforces min_tokens, unless only end tokens are allowed, as at the end of a grammar.
void Sampler::forbid_endings() {
  Token other = 0;
  while (other < count_of(adjusted_) &&
         (adjusted_[other] == kForbidden || endings_.contains(other)))
    ++other;
  if (other == count_of(adjusted_)) return;
  for (const Token token : endings_) {
    if (token >= 0 && token < count_of(adjusted_)) adjusted_[token] = kForbidden;
  }
}

Token Sampler::sample(std::span<const float> logits, const TopChoices& top, int position,
                      const Proposal* proposal) {
  const bool adjusted = adjust(logits, position);
  if (adjusted) logits = adjusted_;
  Token token = top.token[0];
  thread_local LogitBlocks blocks;  // so that many sequences need no more memory than one
  if (settings_.temperature > 0) {
    blocks.read(logits, settings_.temperature);
    token = proposal != nullptr ? judge(blocks, position, *proposal)
                                : draw_from_shortlist(logits, blocks, position);
    if (token == kNoToken) token = draw(blocks, position);
  } else if (adjusted) {
    blocks.read(logits, 1);
    token = blocks.best();
  }
  count(token);
  if (constraint_) constraint_->advance(token);
  return token;
}

// At each row the favourites are the best child, and before it the top choices that outscore it.
void Sampler::announce(const KfTree& tree, const Logits& logits, int position) {
  if (!constraint_) return;
  std::vector<std::vector<Token>> favourites;
  kf_accept(tree, [&](int row) {
    if (!std::isfinite(logits.top[row].log_total)) return kNoToken;
    const auto enter = [&](Token token) {
      if (token < 0 || token >= logits.choosable) return;
      pool_.push_back({token, steer(token, logits[row][token], position + tree.depth[row])});
    };
    pool_.clear();
    std::ranges::for_each(logits.top[row].token, enter);
    for (int child = row + 1; child < tree.rows; ++child) {
      if (tree.parent[child] == row) enter(tree.token[child]);
    }
    keep_best(count_of(pool_));
    std::vector<Token>& ranked = favourites.emplace_back();
    for (const Scored& entry : pool_) {
      ranked.push_back(entry.token);
      if (kf_child(tree, row, entry.token) >= 0) return entry.token;
    }
    return kNoToken;
  });
  constraint_->expect(favourites);
}

void Sampler::count(Token token) {
  if (penalizing()) ++uses_[token];
}

KfPath Sampler::walk(const KfTree& tree, const Logits& logits, int position,
                     std::span<const Proposal> proposals) {
  std::vector<std::pair<Token, size_t>> drawn;  // each with the number of used tokens before it
  const KfPath path = kf_accept(tree, [&](int row) {
    if (!std::isfinite(logits.top[row].log_total)) return kNoToken;
    const size_t used = uses_.size();
    const Token token = sample(logits[row], logits.top[row], position + tree.depth[row],
                               row < count_of(proposals) ? &proposals[row] : nullptr);
    if (penalizing()) drawn.emplace_back(token, used);
    return token;
  });
  for (; !drawn.empty(); drawn.pop_back()) {
    const auto [token, used] = drawn.back();
    --uses_[token];
    if (uses_.size() > used) uses_.erase(token);
  }
  return path;
}

// Sorts the best to the front and drops the rest. Ties go to the lowest token.
void Sampler::keep_best(int count) {
  const auto end = pool_.begin() + std::min(count, count_of(pool_));
  std::ranges::partial_sort(pool_, end, [](const Scored& a, const Scored& b) {
    return a.score != b.score ? a.score > b.score : a.token < b.token;
  });
  pool_.erase(end, pool_.end());
}

void Sampler::drop_up_to(float score) {
  std::erase_if(pool_, [score](const Scored& entry) { return entry.score <= score; });
}

GumbelRace Sampler::race_pool(int position) const {
  GumbelRace race({settings_.seed, position});
  for (const auto [token, score] : pool_) race.enter(token, score);
  return race;
}

double Sampler::weight_above(float floor) const {
  double sum = 0;
  for (const Scored& entry : pool_) sum += entry.score > floor ? std::exp(entry.score) : 0;
  return sum;
}

// Fills pool_ with the tokens that pass every filter except top_p, and returns the total weight
// that top_p allows.
double Sampler::fill_pool(const LogitBlocks& blocks) {
  const float least = settings_.top_k > 0 ? blocks.score_reached_by(settings_.top_k) : kForbidden;
  pool_.clear();
  blocks.for_each_near(least, [&](Token token, float logit) {
    if (logit - blocks.highest() < kHopeless * settings_.temperature) return;
    if (const float score = blocks.score(logit); score >= least) pool_.push_back({token, score});
  });
  if (settings_.top_k > 0) keep_best(settings_.top_k);

  const double nucleus = settings_.top_p < 1 ? settings_.top_p * weight_above(kWeightless) : 0;
  if (settings_.min_p > 0) {
    const double floor = std::log(settings_.min_p);
    std::erase_if(pool_, [floor](const Scored& entry) { return entry.score < floor; });
  }

  return nucleus;
}

// A token is in the nucleus if the better ones do not fill it. Testing only the winner saves the
// sort: if it is out, so is everything below it, and the winner of the rest is tested in turn.
Token Sampler::draw(const LogitBlocks& blocks, int position) {
  const double nucleus = fill_pool(blocks);
  while (true) {
    const GumbelRace race = race_pool(position);
    const float least = race.winning_score();
    if (settings_.top_p == 1 || weight_above(least) < nucleus) return race.winner();
    drop_up_to(least);
  }
}

// Pools the tokens whose score plus noise clears a bar that the winner all but surely does. They
// are a few dozen, and nearly all others are ruled out by their hash and their block's heaviest
// weight.
void Sampler::fill_shortlist(std::span<const float> logits, const LogitBlocks& blocks, double total,
                             int position) {
  const double bar = std::log(std::max(1.0, settings_.top_p * total)) - kShortlistMargin;
  const double limit = (1 + LogitBlocks::kError) * std::exp(-bar);
  // Tokens as light as this cannot make up the weight outside the nucleus, so they lie outside it.
  const double outside = (1 - settings_.top_p - LogitBlocks::kError) * total / count_of(logits);
  const double floor = settings_.min_p > 0 ? std::log(settings_.min_p) : kHopeless;
  const GumbelNoise noise(settings_.seed, position);
  const auto consider = [&](Token token) {
    const float score = blocks.score(logits[token]);
    if (score >= floor && score + noise.bound(token) >= bar && score + noise(token) >= bar) {
      pool_.push_back({token, score});
    }
  };
  pool_.clear();
  for (int block = 0; block < blocks.blocks(); ++block) {
    if (blocks.heaviest(block) < outside) continue;
    noise.for_each_lucky(block * LogitBlocks::kTokens, blocks.end_of(block),
                         blocks.heaviest(block) * limit, consider);
  }
}

// The token that draw() gives, from estimated weights. Returns kNoToken where their error could
// change it, where the shortlist has no winner, and with top_k, for which draw() is quicker.
Token Sampler::draw_from_shortlist(std::span<const float> logits, LogitBlocks& blocks,
                                   int position) {
  if (settings_.top_k > 0 || settings_.temperature < kColdestEstimate) return kNoToken;
  const double total = blocks.estimate_weights();
  fill_shortlist(logits, blocks, total, position);
  const double nucleus = settings_.top_p * total;
  constexpr double kLess = 1 - LogitBlocks::kError;
  constexpr double kMore = 1 + LogitBlocks::kError;
  while (!pool_.empty()) {
    const GumbelRace race = race_pool(position);
    if (settings_.top_p == 1) return race.winner();
    const double weight = std::exp(race.winning_score());
    const double most_above = blocks.weight_above(kLess * weight) - kLess * weight;
    if (most_above < kLess * nucleus) return race.winner();
    if (blocks.weight_above(kMore * weight) < kMore * nucleus) return kNoToken;
    drop_up_to(race.winning_score());
  }
  return kNoToken;
}

Token Sampler::judge(const LogitBlocks& blocks, int position, const Proposal& proposal) {
  const double nucleus = fill_pool(blocks);
  if (settings_.top_p < 1) {
    drop_up_to(kWeightless);
    keep_best(count_of(pool_));
    int kept = 1;
    for (double above = std::exp(pool_[0].score); kept < count_of(pool_); ++kept) {
      if (above >= nucleus && pool_[kept].score < pool_[kept - 1].score) break;
      above += std::exp(pool_[kept].score);
    }
    pool_.resize(kept);
  }

  const auto find = [](std::span<const Scored> entries, Token token, float otherwise) {
    const auto found = std::ranges::find(entries, token, &Scored::token);
    return found != entries.end() ? found->score : otherwise;
  };
  const double total = weight_above(kForbidden);
  const auto p = [&](float score) { return std::exp(score) / total; };
  const auto q = [&](Token token) { return find(proposal.probabilities, token, 0); };
  const double chance = uniform(mix(kJudgeKey, settings_.seed), position);
  if (chance * q(proposal.token) < p(find(pool_, proposal.token, kForbidden)))
    return proposal.token;

  GumbelRace race({settings_.seed, position});
  for (const auto [token, score] : pool_) {
    if (const double rest = p(score) - q(token); rest > 0)
      race.enter(token, static_cast<float>(std::log(rest)));
  }
  return race.winner() != kNoToken ? race.winner() : proposal.token;  // p and q differ by rounding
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
