#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/clock.h"
#include "engine/growing_tree.h"
#include "kflash/budget.h"

namespace kapitsa {

// The drafting half of a round. It grows the trees of several sequences together: each step asks
// one drafter, the cheapest first, for the children of every tree's most promising nodes. Steps go
// on for as long as the budget expects what they add to the whole pass to pay for their time.
class Planner {
 public:
  Planner(KfBudget& budget, std::span<const std::shared_ptr<Drafter>> drafters, const Clock& clock)
      : budget_(budget), drafters_(drafters), clock_(clock) {}

  // The trees will share a pass with `others`. Either all of them have a pinned size, and grow
  // until they are full whatever that costs, or none has.
  void grow(std::span<GrowingTree* const> trees, const Batch& others);

 private:
  struct TakenStep {
    DraftStep step;
    double gain = 0;  // in tokens, less what the further rows cost
    double ms = 0;
    bool trial = false;  // taken to learn its worth
  };

  bool pinned() const { return trees_[0]->sequence().request().rows.has_value(); }
  void share_rows();
  bool apply_constraints();
  bool is_slow(const DraftStep& step) const;
  bool try_step(int drafter);
  void find_members(const DraftStep& step);
  void leave_out_laggards(const DraftStep& step);
  bool worth_taking(const DraftStep& step);
  void catch_up(int drafter);
  double need() const;
  void take(const DraftStep& step);
  void report_steps();

  KfBudget& budget_;
  std::span<const std::shared_ptr<Drafter>> drafters_;
  const Clock& clock_;

  // The rest belongs to one call of grow().
  std::span<GrowingTree* const> trees_;
  Batch others_;
  Load plain_;       // the pass with only the anchors of these trees
  TreeOption best_;  // the pass as it would be if drafting stopped now
  double rate_ = 0;  // in tokens a millisecond, which turns time into tokens
  DrafterSet asked_ = 0;
  DrafterSet declined_ = 0;
  std::vector<GrowingTree*> members_;  // the trees that take part in the step at hand
  std::vector<DraftedTree> shares_;    // for each tree, its rows in best_
  std::vector<TakenStep> steps_;
};

}  // namespace kapitsa
