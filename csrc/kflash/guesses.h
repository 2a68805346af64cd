// KfBudget for a caller that drafts a whole tree at once and runs its own forward pass.
#pragma once

#include <span>
#include <vector>

#include "kflash/budget.h"

namespace kapitsa {

// A tree from one drafter, with its probability for each row given the parent.
struct Guesses {
  KfTree tree = {};
  std::vector<float> probabilities;
};

// The best part of the tree, in best-first order, at the size that the budget chooses.
Guesses prune(KfBudget& budget, const Guesses& guesses, int context);

// Teaches the budget that verifying this tree accepted `path`, and that the round took `ms`.
void observe(KfBudget& budget, const Guesses& guesses, std::span<const int> path, int context,
             double ms);

}  // namespace kapitsa
