#pragma once

#include <span>
#include <vector>

#include "engine/sequence.h"
#include "kflash/acceptance.h"
#include "kflash/tree_builder.h"

namespace kapitsa {

// One sequence's guesses in a round, in best-first order. A constraint adds the text that it
// forces, and removes the guesses that it forbids.
class GrowingTree {
 public:
  // Starts from the anchor alone. `most_rows` holds unless the request pins a size.
  void restart(Sequence& sequence, int most_rows);

  // The horizon is the number of rows whose children might still get into the verified tree.
  void set_horizon(int rows) { horizon_ = rows; }

  // Remembers the nodes of the first rows, and gives the tokens that just those would yield by
  // what the drafters have said since.
  void mark(int rows);
  double marked_tokens() const;

  // Collects the nodes within the horizon that this drafter has not been asked about, and returns
  // whether there are any. The need is the chance that the target reaches one and finds no guess.
  bool find_frontier(int drafter);
  double need() const { return need_; }

  // A request for the frontier's children, and what must follow the drafter's answer.
  Expansion expansion(int drafter);
  void take_answer(int drafter, const Acceptance& acceptance);

  // Asks the constraint about the unchecked rows up to the horizon. Returns whether there were any,
  // in which case others may have moved up.
  bool apply_constraint();

  Sequence& sequence() const { return *sequence_; }
  const Candidates& candidates() const { return candidates_; }
  const TreeBuilder& rows() const { return builder_; }

 private:
  int max_depth() const { return sequence_->tokens_left() - 1; }  // by the length limit
  void rebuild();
  std::vector<int> nodes_to_check() const;

  Sequence* sequence_ = nullptr;
  Constraint* constraint_ = nullptr;  // until it has nothing to say in this round
  int most_rows_ = 1;
  int horizon_ = 0;
  Candidates candidates_;
  TreeBuilder builder_;
  std::vector<int> marked_;
  std::vector<int> frontier_;
  double need_ = 0;
};

}  // namespace kapitsa
