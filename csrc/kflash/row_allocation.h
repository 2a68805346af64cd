#pragma once

#include <array>
#include <span>

#include "kapitsa/tree.h"
#include "kflash/cost_model.h"

namespace kapitsa {

// One size that a pass could have.
struct TreeOption {
  int rows = 1;
  double expected = 1;  // E(n): the tokens that the round is expected to emit
  double cost_ms = 0;
};

// One sequence's tree, before it is cut to size.
struct DraftedTree {
  std::span<const double> weights;  // of its rows, in best-first order
  int context = 0;
  int rows = 1;  // what it is given
};

// The sequences of a pass whose rows are settled.
struct Batch {
  Load load;
  double expected = 0;

  Batch with(int rows, int context, double tokens) const {
    return {load.with(rows, context), expected + tokens};
  }
};

// Hands out a pass's rows by marginal gain. Each tree has its anchor, and each further row goes to
// the one whose next guess is worth most, less what its context adds to the cost.
class RowAllocation {
 public:
  // `allowed` are the totals that the backend offers, ascending. `rate` is in tokens a millisecond.
  RowAllocation(std::span<const DraftedTree> trees, const Batch& others,
                std::span<const int> allowed, const CostModel& cost, double spent_ms, double rate);

  // Ascending, from the size in which nobody drafts. Rows and tokens count the rest of the batch
  // too.
  std::span<const TreeOption> options() const { return std::span(options_).first(count_); }

  void assign(const TreeOption& option, std::span<DraftedTree> trees) const;

 private:
  std::array<TreeOption, kMaxTreeRows + 1> options_;
  int count_ = 0;
  std::array<int, kMaxTreeRows> takers_ = {};  // the tree that gets each further row
  int taken_ = 0;
};

}  // namespace kapitsa
