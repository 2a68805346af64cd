#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/clock.h"
#include "draft/drafter.h"
#include "engine/constraint.h"
#include "kflash/budget.h"
#include "kflash/tree_builder.h"

namespace kapitsa {

struct PlanRequest {
  std::span<const Token> tokens;  // the last one is the anchor
  std::span<const std::unique_ptr<DraftSession>> sessions;
  const Steering& steering;
  std::optional<int> rows;  // a pinned size
  int max_depth;            // deeper tokens would fall beyond the length limit
  bool first_round;
  bool chain = false;
  Constraint* constraint = nullptr;
  std::span<Backlog> backlogs = {};  // by drafter
};

// The drafting half of a round. It asks the drafters for the children of the most promising nodes,
// the cheapest drafter first, for as long as the budget expects a step to pay for its time.
// A constraint adds the text that it forces, and removes the guesses that it forbids.
class Planner {
 public:
  Planner(KfBudget& budget, const Clock& clock) : budget_(budget), clock_(clock) {}

  // Returns the size that would be best beside `others`, or the pinned one.
  int grow(const PlanRequest& request, const Batch& others = {});

  // Of the last round.
  std::span<const double> weights() const { return builder_.weights(); }
  KfTree tree(int rows) const { return builder_.tree(rows); }
  const Candidates& candidates() const { return candidates_; }
  double expected(int rows) const { return builder_.expected(rows); }
  double catch_up_ms() const { return catch_up_ms_; }

 private:
  struct TakenStep {
    DraftStep step;
    double gain = 0;
    double ms = 0;
    bool trial = false;  // taken to learn its worth
  };

  int best_rows() const { return best_.rows - others_.load.rows; }
  void rebuild(const PlanRequest& request);
  int horizon(const PlanRequest& request) const;
  void apply_constraint(const PlanRequest& request);
  double find_frontier(const PlanRequest& request, int drafter);
  bool worth_catching_up(const PlanRequest& request, const DraftStep& step);
  bool try_step(const PlanRequest& request, int drafter);
  void expand(const PlanRequest& request, const DraftStep& step);
  void report_steps();

  KfBudget& budget_;
  const Clock& clock_;
  Candidates candidates_;
  TreeBuilder builder_;

  Batch others_;
  TreeOption best_;  // of the whole pass
  double rate_ = 0;
  double catch_up_ms_ = 0;
  DrafterSet declined_ = 0;
  Constraint* constraint_ = nullptr;  // until it has nothing to say in this round
  std::vector<int> unchecked_;
  std::vector<std::vector<Token>> paths_;  // to those
  std::vector<int> frontier_;
  std::vector<TakenStep> steps_;
};

}  // namespace kapitsa
