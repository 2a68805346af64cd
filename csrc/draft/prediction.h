#pragma once

#include <span>
#include <vector>

#include "base/numbers.h"
#include "draft/drafter.h"

namespace kapitsa {

// Guesses from the text that the caller expects the reply to be. It belongs to one request.
//
// A hidden Markov model aligns the reply with the prediction. At each token the reply is at some
// place in the prediction or has left it, and it may insert, replace or skip tokens, or jump.
class PredictionSession final : public DraftSession {
 public:
  explicit PredictionSession(std::span<const Token> prediction);

  void begin(const DraftPrompt& prompt) override { followed_ = count_of(prompt.tokens); }
  void catch_up(std::span<const Token> tokens) override;
  void expand(const Expansion& expansion) override;
  void commit(const Commit& commit) override { catch_up(commit.tokens); }

  // How many of the prediction's tokens have appeared in the reply, in their places.
  int matched() const { return matched_; }

 private:
  struct Place {
    int next = 0;  // in the prediction
    float weight = 0;
    int run = 0;  // the tokens before it that the reply has just matched
  };
  struct Belief {
    std::vector<Place> places;  // the likeliest first
    float lost = 0;             // with their weights, this makes 1
    int home = 0;               // the last place that was likely
  };

  Token at(int place) const { return place < count_of(tokens_) ? tokens_[place] : kNoToken; }
  Belief advance(const Belief& belief, Token token) const;
  const Belief& belief_at(const Candidates& candidates, int node);
  void count_matches();

  std::vector<Token> tokens_;
  std::vector<int> by_token_;  // all places, sorted by their tokens
  Belief belief_;
  std::vector<Belief> of_nodes_;  // in this round
  int followed_ = 0;
  int counted_ = 0;  // the sequence's tokens up to here have had their chance to match
  std::vector<bool> used_;
  int matched_ = 0;
};

}  // namespace kapitsa
