#pragma once

#include <array>
#include <vector>

#include "engine/planner.h"
#include "engine/sampler.h"

namespace kapitsa {

// Drafts for the ratio rule: one chain, each token drawn at random from the drafters' children.
//
// The rule holds only if whether a token is verified does not depend on which token it is. So the
// length is fixed before the first draw, from this sequence's past rounds, and never from weights.
class SampledChain {
 public:
  KfTree draft(const PlanRequest& request, const KfBudget& budget, const Batch& others,
               uint64_t seed, const Clock& clock);

  // The guess that follows this row, if there is one.
  const Proposal* after(int row) const { return row + 1 < rows_ ? &proposals_[row] : nullptr; }

  void observe(int path_length);
  const Candidates& candidates() const { return candidates_; }

 private:
  int choose_rows(const PlanRequest& request, const KfBudget& budget, const Batch& others) const;
  bool draw(int node, double chance, Proposal& proposal) const;

  Candidates candidates_;
  std::vector<Proposal> proposals_;
  int rows_ = 1;
  int rounds_ = 0;
  double accepted_ = 1.2;  // recent counts, which start from a guess
  double tested_ = 2;
  std::array<double, 2> step_ms_ = {};  // a round's first step, and each later one
};

}  // namespace kapitsa
