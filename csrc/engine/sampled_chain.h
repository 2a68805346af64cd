#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "base/clock.h"
#include "engine/sampler.h"
#include "kflash/budget.h"

namespace kapitsa {

class Sequence;

// Drafts for the ratio rule: one chain, each token drawn at random from the drafters' children.
//
// The rule holds only if whether a token is verified does not depend on which token it is. So the
// length is fixed before the first draw, from this sequence's past rounds, and never from weights.
class SampledChain {
 public:
  // Starts a round's chain, and chooses its length for a pass that it shares with `others`.
  void restart(const Sequence& sequence, const KfBudget& budget, const Batch& others);

  // Grows these sequences' chains to their lengths. Each drafter takes one step for all of them.
  static void grow(std::vector<Sequence*> sequences,
                   std::span<const std::shared_ptr<Drafter>> drafters, const Clock& clock);

  const KfTree& tree() const { return tree_; }
  const Candidates& candidates() const { return candidates_; }

  // The guess that follows each row but the last.
  std::span<const Proposal> proposals() const { return proposals_; }

  void observe(int path_length);

 private:
  int choose_rows(const Sequence& sequence, const KfBudget& budget, const Batch& others) const;
  void draw_next(double step_ms);

  Candidates candidates_;
  KfTree tree_ = {};
  std::vector<Proposal> proposals_;
  int wanted_rows_ = 1;
  int last_node_ = 0;
  uint64_t key_ = 0;  // of this round's draws
  int rounds_ = 0;
  double accepted_ = 1.2;  // recent counts, which start from a guess
  double tested_ = 2;
  // This chain's share of the time of a round's first draft step, and of each later one.
  std::array<double, 2> step_ms_ = {};
};

}  // namespace kapitsa
