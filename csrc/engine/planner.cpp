#include "engine/planner.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/numbers.h"
#include "engine/shared_step.h"

namespace kapitsa {
namespace {

constexpr int kStepsBeforeCosts = 6;  // in the very first round, when no time is known yet
// The rounds that a reply is assumed to last, when a drafter is first considered for it.
constexpr int kRoundsOfCredit = 32;
// The time that one drafter may spend in one round on reading tokens that it has missed.
constexpr double kMostCatchUpMs = 200;
constexpr double kConstraintMs = 0.2;  // about what a question to a grammar takes

// The tokens that the drafter must read before it can guess for this sequence.
int unread(const Sequence& sequence, int drafter) {
  const int length = sequence.backlogs[drafter].length;
  return length == 0 ? sequence.sessions[drafter]->unread() : count_of(sequence.tokens()) - length;
}

}  // namespace

void Planner::grow(std::span<GrowingTree* const> trees, const Batch& others) {
  if (trees.empty()) return;
  trees_ = trees;
  others_ = others;
  plain_ = others.load;
  for (const GrowingTree* tree : trees) plain_ = plain_.with(1, tree->sequence().cache.length());
  steps_.clear();
  asked_ = declined_ = 0;
  share_rows();
  if (!pinned()) rate_ = budget_.early_rate().value_or(best_.expected / best_.cost_ms);
  apply_constraints();

  std::array<int, kMaxDrafters> drafters = {};
  std::iota(drafters.begin(), drafters.end(), 0);
  std::ranges::sort(drafters, {}, [this](int drafter) {
    return std::pair(budget_.usual_ms({.drafter = drafter, .batch = plain_.rows}), drafter);
  });
  while (std::ranges::any_of(drafters, [this](int drafter) { return try_step(drafter); }) ||
         apply_constraints()) {
  }
  if (!pinned() && budget_.cost().measured()) report_steps();
}

// Finds the best pass for the trees as they stand, and sets each tree's horizon a little beyond the
// rows that it has in that pass. The margin is a quarter of those rows, rounded up to the next size
// of pass that the backend offers.
void Planner::share_rows() {
  if (pinned()) return;
  shares_.clear();
  for (const GrowingTree* tree : trees_) {
    shares_.push_back({tree->rows().weights(), tree->sequence().cache.length()});
  }
  best_ = budget_.best(shares_, others_);
  for (size_t at = 0; at < trees_.size(); ++at) {
    const int own = shares_[at].rows;
    const int more = budget_.next_allowed(best_.rows + own / 4) - best_.rows;
    trees_[at]->mark(own);
    trees_[at]->set_horizon(std::min(own + more, budget_.allowed_rows().back() - 1));
  }
}

// A constraint's answers reorder a tree, so it is asked again about the rows that have moved up.
// Returns whether there was anything to ask.
bool Planner::apply_constraints() {
  bool asked = false;
  while (std::ranges::count_if(trees_, &GrowingTree::apply_constraint) > 0) {
    share_rows();
    asked = true;
  }
  return asked;
}

// A quick drafter takes all its steps before a constraint is asked about any of them. A slow one
// must not spend a step on forbidden guesses, nor be credited for them.
bool Planner::is_slow(const DraftStep& step) const {
  return budget_.usual_ms(step) > kConstraintMs;
}

// Returns whether the trees may have changed.
bool Planner::try_step(int drafter) {
  if (contains(declined_, drafter)) return false;
  DraftStep step = {.drafter = drafter, .first = !contains(asked_, drafter), .batch = plain_.rows};
  if (is_slow(step) && apply_constraints()) return true;
  find_members(step);
  if (members_.empty()) return false;  // until another drafter adds nodes
  if (step.first && !pinned()) leave_out_laggards(step);
  step.need = need();
  if (members_.empty() || !worth_taking(step)) {
    declined_ |= 1U << drafter;
    return false;
  }
  if (step.first) catch_up(drafter);
  step.need = need();
  take(step);
  return true;
}

// A sequence that stays out of a drafter's first step stays out of its later ones too.
void Planner::find_members(const DraftStep& step) {
  members_.clear();
  for (GrowingTree* tree : trees_) {
    const bool may_ask = step.first ? step.drafter < count_of(tree->sequence().sessions)
                                    : contains(tree->candidates()[0].asked, step.drafter);
    if (may_ask && tree->find_frontier(step.drafter)) members_.push_back(tree);
  }
}

// See DraftStep::need.
double Planner::need() const {
  double sum = 0;
  for (const GrowingTree* tree : members_) sum += tree->need();
  return sum / plain_.rows;
}

// Removes from this step the sequences that the drafter is too far behind on. Reading the missed
// tokens pays only if the drafter stays useful, which nobody knows in advance. So, as in the ski
// rental problem, a sequence waits until the tokens that it has lost without the drafter are worth
// as much as the reading would cost. That never happens while the context drafter is copying a long
// passage, nor in a batch where drafting hardly pays. A reply that the drafter has never seen is
// credited in advance with the losses of kRoundsOfCredit rounds.
void Planner::leave_out_laggards(const DraftStep& step) {
  const int drafter = step.drafter;
  const auto price_of = [&](const GrowingTree* tree) {
    return rate_ * budget_.reading_ms(drafter, unread(tree->sequence(), drafter));
  };
  const double loss_per_need = budget_.loss_without(drafter, plain_, rate_);
  const auto lags = [&](const GrowingTree* tree) {
    const Backlog& backlog = tree->sequence().backlogs[drafter];
    const double credit = backlog.length == 0 ? kRoundsOfCredit * tree->need() * loss_per_need : 0;
    return backlog.loss + credit + kNegligibleTokens < price_of(tree);
  };
  double price_of_all = 0;
  for (const GrowingTree* tree : members_) {
    tree->sequence().backlogs[drafter].loss += tree->need() * loss_per_need;
    price_of_all += price_of(tree);
  }
  if (std::ranges::all_of(members_, lags) && budget_.saved_for_probe(step, price_of_all)) {
    for (const GrowingTree* tree : members_) tree->sequence().backlogs[drafter].loss = price_of_all;
  }
  std::erase_if(members_, lags);
}

bool Planner::worth_taking(const DraftStep& step) {
  if (pinned()) return true;
  const bool worthwhile = budget_.cost().measured() ? budget_.worth_taking(step, rate_)
                                                    : count_of(steps_) < kStepsBeforeCosts;
  // A drafter that did badly on the last text gets a new chance on the next. In a batch its record
  // comes from many texts, and one more changes little.
  const bool new_text = step.batch == 1 && trees_[0]->sequence().output.progress.rounds == 0;
  return worthwhile || (step.first && new_text);
}

// Lets the drafter read what it has missed of each member. Once kMostCatchUpMs is spent, the other
// members leave the step and catch up in a later round, so that no round stalls all streams.
void Planner::catch_up(int drafter) {
  double spent_ms = 0;
  size_t done = 0;
  for (; done < members_.size() && (pinned() || spent_ms <= kMostCatchUpMs); ++done) {
    Sequence& sequence = members_[done]->sequence();
    const int tokens = unread(sequence, drafter);
    const double started = clock_();
    on_behalf_of(sequence, [&] { sequence.sessions[drafter]->catch_up(sequence.tokens()); });
    const double ms = clock_() - started;
    budget_.observe_reading(drafter, tokens, ms);
    sequence.backlogs[drafter] = {.length = count_of(sequence.tokens())};
    spent_ms += ms;
  }
  members_.resize(done);
}

void Planner::take(const DraftStep& step) {
  const double started = clock_();
  SharedStep shared;
  for (GrowingTree* tree : members_) shared.add(tree->sequence(), tree->expansion(step.drafter));
  shared.run(drafters_, step.first);
  asked_ |= 1U << step.drafter;

  for (GrowingTree* tree : members_) tree->take_answer(step.drafter, budget_.acceptance());
  // New probabilities for guesses that were already in the tree gain no token. So the pass without
  // this step is valued by the new probabilities too.
  TreeOption before = {.expected = others_.expected, .cost_ms = best_.cost_ms};
  for (const GrowingTree* tree : trees_) before.expected += tree->marked_tokens();
  share_rows();
  if (is_slow(step)) apply_constraints();
  const double gain = best_.expected - before.expected - rate_ * (best_.cost_ms - before.cost_ms);
  steps_.push_back({step, gain, clock_() - started, !budget_.pays(step, rate_)});
}

// A step makes the same drafter's later steps possible, so it is credited with their profit, which
// is their gain less the price of their time. If they made a loss instead, it is charged at most
// the price of the very next one, because drafting could have stopped after that. If that one was a
// trial it is charged nothing, because a trial is taken in order to learn and not to gain.
void Planner::report_steps() {
  std::array<double, kMaxDrafters> later_profits = {};
  for (int at = count_of(steps_) - 1; at >= 0; --at) {
    const TakenStep& taken = steps_[at];
    double& profit = later_profits[taken.step.drafter];
    budget_.observe_step(taken.step, taken.gain + profit, taken.ms, rate_);
    const double price = rate_ * taken.ms;
    profit = std::max(profit + taken.gain - price, taken.trial ? 0 : -price);
  }
}

}  // namespace kapitsa
