#pragma once

#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "backend/backend.h"
#include "base/random.h"
#include "draft/drafter.h"
#include "engine/logit_blocks.h"
#include "engine/output.h"
#include "engine/request.h"
#include "model/decoder.h"

namespace kapitsa {

struct Scored {
  Token token;
  float score;
};

// A guess that was drawn at random, and the probabilities that it was drawn by.
struct Proposal {
  Token token = kNoToken;
  std::vector<Scored> probabilities;
};

// Chooses one sequence's tokens. A choice is the allowed token with the greatest
// logit / temperature + noise(seed, position, token), which is a sample from their softmax. So it
// depends on the text so far and the seed, and not on how rounds happened to fall.
class Sampler final : public Steering {
 public:
  explicit Sampler(const Request& request);

  // A description of this sampler's choices for the backend to make, or nothing if the backend
  // lacks a setting or the host is quicker. A reply is sampled by the backend for all of its tokens
  // or for none, since a backend's noise may round differently from the host's.
  std::optional<Draw> plain_draw(int position, int choices) const;

  // Picks the token at `position`, and counts it for the penalties of those that follow.
  //
  // A proposal is judged by the ratio rule instead: it is kept with probability min(1, p / q), and
  // otherwise replaced by a sample of what p has beyond q. That too is a sample of p.
  Token sample(std::span<const float> logits, const TopChoices& top, int position,
               const Proposal* proposal = nullptr);
  // Tells the constraint, if there is one, which way sample() will probably take through a tree.
  void announce(const KfTree& tree, const Logits& logits, int position);
  // Counts a token for the penalties without sampling it, for a path that walk() has found.
  void count(Token token);

  // The path that sample() would take through a tree whose first choice stands at `position`. It
  // ends early at logits that are not finite. Nothing is counted, and any thread may call it, so it
  // is not for a reply with a constraint. `proposals` has one for each row that a drawn guess
  // follows.
  KfPath walk(const KfTree& tree, const Logits& logits, int position,
              std::span<const Proposal> proposals);

  float steer(Token token, float logit, int position) const override;
  float cutoff(const Scores& scores) const override;
  std::optional<Draw> likely_draw(int position) const override;

  TokenLogprob report(std::span<const float> logits, const TopChoices& top, Token chosen,
                      int alternatives);

 private:
  bool penalizing() const;
  Draw draw_at(int position, int choices) const;
  float penalized(float logit, int uses) const;
  bool adjust(std::span<const float> logits, int position);
  void forbid_endings();
  void keep_best(int count);
  void drop_up_to(float score);
  GumbelRace race_pool(int position) const;
  double weight_above(float floor) const;
  double fill_pool(const LogitBlocks& blocks);
  Token draw(const LogitBlocks& blocks, int position);
  void fill_shortlist(std::span<const float> logits, const LogitBlocks& blocks, double total,
                      int position);
  Token draw_from_shortlist(std::span<const float> logits, LogitBlocks& blocks, int position);
  Token judge(const LogitBlocks& blocks, int position, const Proposal& proposal);

  Sampling settings_;
  bool full_draws_;
  std::shared_ptr<Constraint> constraint_;
  std::unordered_map<Token, int> uses_;  // in the reply; 0 for a token that only the prompt has
  std::set<Token> endings_;              // that min_tokens holds back
  int64_t first_ending_;                 // the position from which they may come
  std::vector<uint32_t> allowed_;
  std::vector<float> adjusted_;
  std::vector<Scored> pool_;
};

}  // namespace kapitsa
