#include "kflash/row_allocation.h"

#include <algorithm>

#include "base/numbers.h"

namespace kapitsa {

RowAllocation::RowAllocation(std::span<const DraftedTree> trees, const Batch& others,
                             std::span<const int> allowed, const CostModel& cost, double spent_ms,
                             double rate) {
  Batch pass = others;
  for (const DraftedTree& tree : trees) pass = pass.with(1, tree.context, 1);
  const auto add_option = [&](int rows) {
    Load billed = pass.load;
    const auto size = std::ranges::lower_bound(allowed, rows);
    billed.rows = size == allowed.end() ? rows : *size;
    options_[count_++] = {rows, pass.expected, spent_ms + cost(billed)};
  };
  add_option(pass.load.rows);
  if (pass.load.rows >= allowed.back()) return;

  std::array<int, kMaxTreeRows> given = {};  // there are fewer trees than that, or no row to give
  const auto take_row = [&] {
    int best = -1;
    double best_gain = 0;
    for (int at = 0; at < count_of(trees); ++at) {
      const DraftedTree& tree = trees[at];
      if (given[at] + 1 == count_of(tree.weights)) continue;
      const double gain =
          tree.weights[given[at] + 1] - rate * cost.per_row_of_context(tree.context);
      if (best < 0 || gain > best_gain) {
        best = at;
        best_gain = gain;
      }
    }
    if (best < 0) return false;
    takers_[taken_++] = best;
    pass.expected += trees[best].weights[++given[best]];
    pass.load.rows += 1;
    pass.load.row_context += trees[best].context;
    return true;
  };
  for (const int rows : allowed) {
    if (rows <= pass.load.rows) continue;
    if (!take_row()) break;
    while (pass.load.rows < rows && take_row()) {
    }
    add_option(rows);
  }
}

void RowAllocation::assign(const TreeOption& option, std::span<DraftedTree> trees) const {
  for (DraftedTree& tree : trees) tree.rows = 1;
  for (int at = 0; at < std::min(taken_, option.rows - options_[0].rows); ++at) {
    ++trees[takers_[at]].rows;
  }
}

}  // namespace kapitsa
