#pragma once

#include <array>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kflash/acceptance.h"
#include "kflash/candidates.h"
#include "kflash/cost_model.h"
#include "kflash/row_allocation.h"
#include "kflash/step_value.h"

namespace kapitsa {

struct RoundOutcome {
  std::span<const Token> choices;  // the target's choice after each row of the accepted path
  int rows = 1;
  int context = 0;
  double draft_ms = 0;
  double verify_ms = 0;
  bool pinned = false;  // the size was not the budget's choice, so it says nothing of its rate
  std::optional<double> expected = std::nullopt;  // E(n) of the tree, if it is known
};

// The same for a pass that several sequences may share.
struct PassOutcome {
  Load load;
  int tokens = 0;
  double expected = 0;
  double draft_ms = 0;
  double verify_ms = 0;
  bool pinned = false;
};

// Decides how large a tree pays on this machine, from acceptance rates and times that it learns.
// It changes how fast text comes and never which. Not thread-safe.
class KfBudget {
 public:
  KfBudget();

  // The scoring rules: the most expected / cost without a rate, and the most
  // expected - rate * cost with one. A tie goes to the earlier option.
  static TreeOption best_of(std::span<const TreeOption> options, std::optional<double> rate);

  // The row counts that the backend offers, and how many rows it can take when that is more than
  // 8. One row, which is not drafting, is always allowed. At first, every count is.
  void set_rows(std::span<const int> counts);
  void set_wide(int capacity);
  std::span<const int> allowed_rows() const { return allowed_; }
  int next_allowed(int rows) const;  // the next count up, or the largest
  Load billed(Load load) const;      // a pass between two counts costs what the larger one does

  // How many sequences share the coming passes. When that changes, the rate is measured anew.
  void set_batch_size(int sequences);

  // The sizes that a pass could have, if these trees join `others`. The last may exceed their rows
  // where the backend has no smaller count. `spent_ms` is what drafting has cost this round.
  RowAllocation sizes(std::span<const DraftedTree> trees, const Batch& others,
                      double spent_ms) const;

  // The best of them, by which it also sets each tree's rows.
  TreeOption best(std::span<DraftedTree> trees, const Batch& others) const;

  // Whether a pass of so many rows can take a guess.
  bool has_room(int rows) const { return rows < allowed_.back(); }

  // Sets each tree's rows by the best size, except that now and then it tries a neighbouring one
  // or the smallest, to keep its cost fresh.
  void allocate_rows(std::span<DraftedTree> trees, const Batch& others, double spent_ms);

  // The same for one tree alone.
  int choose(std::span<const double> weights, int context, double spent_ms);

  // See StepValue. A step that several sequences share is priced as a whole, by what such steps
  // have cost and gained in batches of about that size.
  bool pays(const DraftStep& step, double rate) const { return value_of(step).pays(step, rate); }
  bool worth_taking(const DraftStep& step, double rate);
  void observe_step(const DraftStep& step, double gain, double ms, double rate);
  bool saved_for_probe(const DraftStep& step, double price);
  double reading_ms(int drafter, int tokens) const { return steps_[0][drafter].reading_ms(tokens); }
  void observe_reading(int drafter, int tokens, double ms) {
    steps_[0][drafter].record_reading(tokens, ms);
  }
  double usual_ms(const DraftStep& step) const { return value_of(step).usual_ms(step.first); }
  std::optional<double> profit(int drafter, int batch) const;

  // The tokens that a sequence loses in a round by going without this drafter, from 0 to 1, if it
  // is sure to need a guess. The caller multiplies that by DraftStep::need. `plain` is the load of
  // the pass without guesses.
  double loss_without(int drafter, const Load& plain, double rate) const;

  // Learns from a round of one tree.
  void observe(const Candidates& candidates, const RoundOutcome& outcome);

  // The two halves of that: once for each tree of a pass, and once for the pass.
  void observe_tree(const Candidates& candidates, std::span<const Token> choices);
  void observe_pass(const PassOutcome& outcome);

  // The recent speed in tokens per millisecond, capped by what the trees were expected to yield.
  // Without the cap, a lucky run would raise the price of time until no guess seemed to pay, and
  // drafting would stop.
  std::optional<double> rate() const;
  std::optional<double> early_rate() const;  // the same from the first round on, so noisier

  const Acceptance& acceptance() const { return acceptance_; }
  const CostModel& cost() const { return cost_; }

  // What has been learned; it holds no text. load() returns false, and changes nothing, if the
  // bytes are damaged or of another format.
  std::string save() const;
  bool load(std::string_view bytes);

 private:
  void update_allowed();
  double most_gain(const Load& load, double rate) const;

  // Step values are learned for each class of batch sizes. Every small size is a class by itself,
  // because one more sequence may take the last cheap row.
  static constexpr std::array<int, 10> kLargestOfClass = {1, 2, 3, 4, 5, 6, 7, 8, 16, kMaxTreeRows};
  static size_t class_of(int batch);
  StepValue& value_of(const DraftStep& step) { return steps_[class_of(step.batch)][step.drafter]; }
  const StepValue& value_of(const DraftStep& step) const {
    return steps_[class_of(step.batch)][step.drafter];
  }

  std::vector<int> counts_;
  int wide_ = kMaxTreeRows;
  std::vector<int> allowed_;

  Acceptance acceptance_;
  std::array<std::array<StepValue, kMaxDrafters>, kLargestOfClass.size()> steps_;
  CostModel cost_;

  int batch_size_ = 1;
  double recent_tokens_ = 0;
  double recent_expected_ = 0;
  double recent_ms_ = 0;
  double steps_ms_ = 0;  // what this round's draft steps usually take
  int64_t rounds_ = 0;
  int64_t choices_ = 0;
  int64_t passes_ = 0;
  std::array<int64_t, kMaxTreeRows + 1> timed_until_ = {};  // by rows, the pass when it is stale
};

}  // namespace kapitsa
