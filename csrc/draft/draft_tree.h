#pragma once

#include <array>

#include "draft/drafter.h"
#include "kflash/tree.h"

namespace kapitsa {

// Up to this many unread tokens are run as extra rows of a round's first draft pass, which costs
// less than giving them a pass of their own.
inline constexpr int kLongestTrunk = 8;

// The rows that a drafter which works token by token has run in this round. The tokens that it had
// not read yet are a trunk, and the candidates grow from its end.
class DraftTree {
 public:
  // An id from the target's padding may be beyond the drafter's tables. Any token can stand in.
  explicit DraftTree(int vocabulary) : vocabulary_(vocabulary) {}
  Token own(Token token) const { return token < vocabulary_ ? token : 0; }

  const KfTree& tree() const { return tree_; }
  int rows() const { return tree_.rows; }
  int node(int row) const { return nodes_[row]; }
  void clear() { tree_.rows = 0; }

  // Adds the trunk if the tree is empty, and then as many of the nodes as fit. Returns the row of
  // the first node.
  int grow(std::span<const Token> trunk, const Expansion& expansion) {
    if (rows() == 0) {
      for (const Token token : trunk) add(token, rows() - 1, -1);
    }
    const int first = rows();
    for (const int node : expansion.nodes) {
      const Candidate& candidate = expansion.candidates[node];
      const int parent = node == 0 ? first - 1 : row_of(candidate.parent);
      if (rows() < kMaxTreeRows && (node == 0 || parent >= 0)) add(candidate.token, parent, node);
    }
    return first;
  }

  // A row whose token the backend has yet to choose, and what it chose. `node` may be -1.
  int add_unknown(int parent) {
    add(0, parent, -1);
    return rows() - 1;
  }
  void settle(int row, Token token, int node) {
    tree_.token[row] = own(token);
    nodes_[row] = node;
  }

 private:
  void add(Token token, int parent, int node) { nodes_[add_row(tree_, own(token), parent)] = node; }

  int row_of(int node) const {
    for (int row = 0; row < rows(); ++row) {
      if (nodes_[row] == node) return row;
    }
    return -1;
  }

  int vocabulary_;
  KfTree tree_ = {};
  std::array<int, kMaxTreeRows> nodes_ = {};  // the candidate of each row, or -1 on the trunk
};

}  // namespace kapitsa
