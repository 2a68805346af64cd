#include "draft/prediction.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace kapitsa {
namespace {

// The chances of what the reply does next, at a place in the prediction. After a token that did not
// match, a further edit is far likelier.
struct Moves {
  float match, insert, replace, skip, leave;
};
constexpr Moves kInStep = {0.94F, 0.01F, 0.025F, 0.015F, 0.01F};
constexpr Moves kAfterEdit = {0.5F, 0.2F, 0.1F, 0.15F, 0.05F};
constexpr int kLongestSkip = 16;

// The same, once it has left: it comes back where it left, or anywhere.
constexpr float kReturn = 0.03F;
constexpr float kJump = 0.05F;
constexpr float kLostAtFirst = 0.3F;

constexpr float kUnseenToken = 1e-3F;  // the chance of a token, beyond its share of the prediction
constexpr int kMostPlaces = 24;
constexpr float kLikely = 0.6F;
constexpr float kLeastGuess = 0.02F;

}  // namespace

PredictionSession::PredictionSession(std::span<const Token> prediction)
    : tokens_(prediction.begin(), prediction.end()),
      by_token_(prediction.size()),
      belief_{.places = {{0, 1 - kLostAtFirst}}, .lost = kLostAtFirst},
      used_(prediction.size()) {
  std::iota(by_token_.begin(), by_token_.end(), 0);
  std::ranges::sort(by_token_, {}, [this](int place) { return std::pair(tokens_[place], place); });
}

PredictionSession::Belief PredictionSession::advance(const Belief& belief, Token token) const {
  const auto [first, last] =
      std::ranges::equal_range(by_token_, token, {}, [this](int place) { return tokens_[place]; });
  const auto size = static_cast<float>(tokens_.size());
  // Smoothed, since a short prediction says little of how common a token is.
  const float chance = kUnseenToken + static_cast<float>(last - first) / (size + 100);

  Belief next = {.places = {}, .lost = belief.lost * (1 - kReturn - kJump) * chance};
  const auto add = [&](Place place) {
    const auto found = std::ranges::find(next.places, place.next, &Place::next);
    if (found == next.places.end()) return next.places.push_back(place);
    if (place.weight > found->weight) found->run = place.run;
    found->weight += place.weight;
  };
  for (const auto [place, weight, run] : belief.places) {
    const Moves& moves = run > 0 ? kInStep : kAfterEdit;
    if (at(place) == token) {
      add({place + 1, weight * moves.match, run + 1});
    } else {
      add({place, weight * moves.insert * chance});
      add({place + 1, weight * moves.replace * chance});
    }
    for (int skipped = 1; skipped <= kLongestSkip; ++skipped) {
      const float share = 1.0F / static_cast<float>(skipped * (skipped + 1));
      if (at(place + skipped) == token) add({place + skipped + 1, weight * moves.skip * share, 1});
    }
    next.lost += weight * moves.leave * chance;
  }

  // For a common token, only the kMostPlaces places that follow the last likely one are tried.
  if (at(belief.home) == token) add({belief.home + 1, belief.lost * kReturn, 1});
  const auto count = std::min<ptrdiff_t>(kMostPlaces, last - first);
  const auto from = std::min(std::lower_bound(first, last, belief.home), last - count);
  for (const int place : std::span(from, from + count)) {
    add({place + 1, (belief.lost * kJump + kInStep.leave) / (size + 100), 1});
  }

  std::ranges::sort(next.places, {},
                    [](Place place) { return std::pair(-place.weight, place.next); });
  if (count_of(next.places) > kMostPlaces) next.places.resize(kMostPlaces);
  float total = next.lost;
  for (const Place& place : next.places) total += place.weight;
  for (Place& place : next.places) place.weight /= total;
  next.lost /= total;
  const bool found =
      !next.places.empty() && next.places[0].weight > kLikely && next.places[0].run > 0;
  next.home = found ? next.places[0].next : belief.home;
  return next;
}

void PredictionSession::catch_up(std::span<const Token> tokens) {
  of_nodes_.clear();
  while (followed_ < count_of(tokens)) {
    belief_ = advance(belief_, tokens[followed_++]);
    count_matches();
  }
}

// A place may become likely only some tokens after the reply has reached it.
void PredictionSession::count_matches() {
  if (belief_.places.empty() || belief_.places[0].weight <= kLikely) return;
  const Place& best = belief_.places[0];
  for (int back = 1; back <= std::min(best.run, followed_ - counted_); ++back) {
    matched_ += used_[best.next - back] ? 0 : 1;
    used_[best.next - back] = true;
  }
  if (best.run > 0) counted_ = followed_;
}

const PredictionSession::Belief& PredictionSession::belief_at(const Candidates& candidates,
                                                              int node) {
  if (node == 0) return belief_;
  if (of_nodes_[node].places.empty()) {
    of_nodes_[node] =
        advance(belief_at(candidates, candidates[node].parent), candidates[node].token);
  }
  return of_nodes_[node];
}

void PredictionSession::expand(const Expansion& expansion) {
  of_nodes_.resize(expansion.candidates.size());
  std::vector<std::pair<Token, float>> guesses;
  const auto add = [&](int place, float probability) {
    if (at(place) == kNoToken) return;
    const auto found = std::ranges::find(guesses, at(place), &std::pair<Token, float>::first);
    (found != guesses.end() ? *found : guesses.emplace_back(at(place), 0)).second += probability;
  };
  for (const int node : expansion.nodes) {
    const Belief& belief = belief_at(expansion.candidates, node);
    guesses.clear();
    for (const auto [place, weight, run] : belief.places) {
      add(place, weight * (run > 0 ? kInStep : kAfterEdit).match);
    }
    for (const auto& [token, probability] : guesses) {
      if (probability >= kLeastGuess) expansion.offer(node, token, std::min(probability, 1.0F));
    }
  }
}

}  // namespace kapitsa
