// Making tree descriptors, and the plan that moves an accepted path into the history.
#pragma once

#include <span>

#include "kapitsa/tree.h"

namespace kapitsa {

// Appends a row and returns its number. The tree has room, and `parent` is -1 only for row 0.
int add_row(KfTree& tree, Token token, int parent);

// The same for input that nobody has checked. Throws if it is not a tree.
KfTree make_tree(std::span<const Token> tokens, std::span<const int> parents);

// KV tree compaction. A pass leaves row r's keys and values in slot history + r, and the path's
// belong in slot history + depth. Apply the moves in order: one may overwrite an earlier source.
struct CompactionPlan {
  struct Move {
    int from;
    int to;
  };
  int count = 0;
  Move moves[kMaxTreeRows] = {};
};

CompactionPlan plan_compaction(const KfPath& path, int history);

}  // namespace kapitsa
