#pragma once

#include <span>
#include <vector>

#include "kapitsa/tree.h"
#include "kflash/candidates.h"

namespace kapitsa {

// Orders candidates best-first. A node's weight is the product of the calibrated probabilities on
// its path, which is the chance that it is accepted. No child outweighs its parent, so for every n
// the first n rows form a tree, and it is the one of n rows with the greatest expected output.
class TreeBuilder {
 public:
  // A chain takes only the best child of each row.
  void build(const Candidates& candidates, int max_rows, bool chain = false);

  int size() const { return tree_.rows; }
  int node(int row) const { return nodes_[row]; }
  std::span<const double> weights() const { return {weights_, static_cast<size_t>(tree_.rows)}; }
  double expected(int rows) const;  // E(n)

  // The first `rows` rows, or all of them if there are fewer.
  KfTree tree(int rows) const;

 private:
  struct Waiting {
    double weight;
    int node;
    int parent_row;
  };

  std::vector<Waiting> heap_;
  KfTree tree_ = {};
  int nodes_[kMaxTreeRows] = {};
  double weights_[kMaxTreeRows] = {};
};

}  // namespace kapitsa
