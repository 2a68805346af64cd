#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "draft/drafter.h"
#include "engine/request.h"

namespace kapitsa {

// Chooses one sequence's tokens. A choice is the allowed token with the greatest
// logit / temperature + noise(seed, position, token), which is a sample from their softmax. So it
// depends on the text so far and the seed, and not on how rounds happened to fall.
class Sampler final : public Steering {
 public:
  Sampler(const Sampling& settings, std::span<const Token> prompt);

  // Picks the token at `position`, and counts it for the penalties of those that follow.
  Token sample(std::span<const float> logits, const TopChoices& top, int position);

  float steer(Token token, float logit, int position) const override;

  TokenLogprob report(std::span<const float> logits, const TopChoices& top, Token chosen,
                      int alternatives);

 private:
  struct Scored {
    Token token;
    float score;
  };

  bool penalizing() const;
  float penalized(float logit, int uses) const;
  void keep_best(int count);
  Token draw(std::span<const float> logits, int position);

  Sampling settings_;
  std::unordered_map<Token, int> uses_;  // in the reply; 0 for a token that only the prompt has
  std::vector<float> adjusted_;
  std::vector<Scored> pool_;
};

}  // namespace kapitsa
