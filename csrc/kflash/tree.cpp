#include "kflash/tree.h"

#include <cassert>

#include "base/check.h"
#include "base/numbers.h"

namespace kapitsa {

int add_row(KfTree& tree, Token token, int parent) {
  assert(tree.rows < kMaxTreeRows && parent < tree.rows);
  const int row = tree.rows++;
  tree.token[row] = token;
  tree.parent[row] = parent;
  tree.depth[row] = parent < 0 ? 0 : tree.depth[parent] + 1;
  tree.mask[row] = (parent < 0 ? 0 : tree.mask[parent]) | uint64_t{1} << row;
  return row;
}

KfTree make_tree(std::span<const Token> tokens, std::span<const int> parents) {
  require(tokens.size() == parents.size(), "a tree needs one parent for each token, but got ",
          tokens.size(), " tokens and ", parents.size(), " parents");
  require(!tokens.empty() && tokens.size() <= kMaxTreeRows, "a tree has 1 to ", kMaxTreeRows,
          " rows, not ", tokens.size());
  require(parents[0] == -1, "the parent of tree row 0 must be -1, not ", parents[0]);
  KfTree tree = {};
  for (int row = 0; row < count_of(tokens); ++row) {
    require(tokens[row] >= 0, "tree row ", row, " holds the negative token id ", tokens[row]);
    require(row == 0 || (parents[row] >= 0 && parents[row] < row), "the parent of tree row ", row,
            " must be an earlier row, not ", parents[row]);
    add_row(tree, tokens[row], parents[row]);
  }
  return tree;
}

CompactionPlan plan_compaction(const KfPath& path, int history) {
  CompactionPlan plan;
  for (int depth = 0; depth < path.length; ++depth) {
    if (path.row[depth] != depth) {
      plan.moves[plan.count++] = {.from = history + path.row[depth], .to = history + depth};
    }
  }
  return plan;
}

}  // namespace kapitsa
