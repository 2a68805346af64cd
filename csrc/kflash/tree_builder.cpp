#include "kflash/tree_builder.h"

#include <algorithm>
#include <numeric>

#include "kflash/tree.h"

namespace kapitsa {

void TreeBuilder::build(const Candidates& candidates, int max_rows, bool chain) {
  // Of equal weights, the node that was offered first goes first.
  const auto lighter = [](const Waiting& a, const Waiting& b) {
    return a.weight != b.weight ? a.weight < b.weight : a.node > b.node;
  };
  tree_.rows = 0;
  heap_.assign(1, {.weight = 1, .node = 0, .parent_row = -1});
  while (!heap_.empty() && tree_.rows < std::min(max_rows, kMaxTreeRows)) {
    std::ranges::pop_heap(heap_, lighter);
    const Waiting best = heap_.back();
    heap_.pop_back();
    if (chain) heap_.clear();

    const int row = add_row(tree_, candidates[best.node].token, best.parent_row);
    nodes_[row] = best.node;
    weights_[row] = best.weight;
    candidates.for_each_child(best.node, [&](int child) {
      if (candidates[child].verdict == Verdict::kForbidden) return;
      heap_.push_back({best.weight * candidates[child].probability, child, row});
      std::ranges::push_heap(heap_, lighter);
    });
  }
}

double TreeBuilder::expected(int rows) const {
  return std::accumulate(weights_, weights_ + std::min(rows, tree_.rows), 0.0);
}

KfTree TreeBuilder::tree(int rows) const {
  KfTree tree = tree_;
  tree.rows = std::min(rows, tree_.rows);
  return tree;
}

}  // namespace kapitsa
