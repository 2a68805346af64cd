#include "engine/planner.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr double kLeastWeight = 0.03;
constexpr int kStepsBeforeCosts = 6;  // in the very first round, when no time is known yet

int context_of(const PlanRequest& request) { return count_of(request.tokens) - 1; }

int unread(const PlanRequest& request, int drafter) {
  const int length = request.backlogs[drafter].length;
  return length == 0 ? 0 : count_of(request.tokens) - length;
}

}  // namespace

int Planner::grow(const PlanRequest& request, const Batch& others) {
  others_ = others;
  candidates_.reset(request.tokens.back());
  steps_.clear();
  declined_ = 0;
  catch_up_ms_ = 0;
  constraint_ = request.constraint;
  rebuild(request);
  rate_ = budget_.early_rate().value_or(best_.expected / best_.cost_ms);
  apply_constraint(request);

  std::array<int, kMaxDrafters> numbers = {};
  std::iota(numbers.begin(), numbers.end(), 0);
  const auto drafters = std::span(numbers).first(request.sessions.size());
  for (size_t at = 0; at < drafters.size(); ++at) {
    const auto rest = drafters.subspan(at);
    std::swap(rest[0], *std::ranges::min_element(rest, {}, [this](int drafter) {
                return budget_.first_step_ms(drafter);
              }));
  }
  while (std::ranges::any_of(drafters, [&](int drafter) { return try_step(request, drafter); })) {
  }

  if (request.rows) return *request.rows;
  if (budget_.cost().measured()) report_steps();
  return best_rows();
}

void Planner::rebuild(const PlanRequest& request) {
  builder_.build(candidates_, request.rows.value_or(budget_.allowed_rows().back()), request.chain);
  best_ = budget_.best({builder_.weights(), context_of(request)}, others_);
}

// The rows whose children might still get into the tree: those in it, and a few beyond.
int Planner::horizon(const PlanRequest& request) const {
  const int reach = budget_.next_allowed(best_.rows + best_rows() / 4) - others_.load.rows;
  return request.rows ? *request.rows - 1 : std::min(reach, budget_.allowed_rows().back() - 1);
}

// Asks about the rows that might be verified, and again about those that then move up.
void Planner::apply_constraint(const PlanRequest& request) {
  while (constraint_ != nullptr) {
    unchecked_.clear();
    for (int row = 0; row < std::min(horizon(request) + 1, builder_.size()); ++row) {
      const int node = builder_.node(row);
      if (candidates_[node].verdict == Verdict::kUnchecked) unchecked_.push_back(node);
    }
    if (unchecked_.empty()) return;
    paths_.resize(unchecked_.size());
    for (size_t at = 0; at < paths_.size(); ++at) candidates_.path_to(unchecked_[at], paths_[at]);
    const std::vector<Constraint::Continuation> answers = constraint_->look_ahead(paths_);
    if (answers.size() != paths_.size()) {
      constraint_ = nullptr;
      return;
    }
    for (size_t at = 0; at < answers.size(); ++at) {
      int node = unchecked_[at];
      const Constraint::Continuation& forced = answers[at];
      if (candidates_[node].verdict != Verdict::kUnchecked) continue;  // by an ancestor's answer
      if (!forced) {
        candidates_.forbid(node);
        continue;
      }
      candidates_[node].verdict = Verdict::kAllowed;
      for (const Token token : *forced) {
        if (candidates_[node].depth >= std::min(request.max_depth, kMaxTreeRows)) break;
        node = candidates_.force(node, token);
      }
    }
    rebuild(request);
  }
}

// Collects the nodes whose children this drafter might still get into the tree. Returns the chance
// that the target reaches one of them and finds no guess there.
double Planner::find_frontier(const PlanRequest& request, int drafter) {
  frontier_.clear();
  double need = 0;
  for (int row = 0, rows = std::min(horizon(request), builder_.size()); row < rows; ++row) {
    const int node = builder_.node(row);
    const double weight = builder_.weights()[row];
    if (contains(candidates_[node].asked, drafter)) continue;
    if (!request.rows && (weight < kLeastWeight || candidates_[node].depth >= request.max_depth)) {
      continue;
    }
    double unguessed = 1;
    candidates_.for_each_child(node,
                               [&](int child) { unguessed -= candidates_[child].probability; });
    need += weight * std::max(unguessed, 0.0);
    frontier_.push_back(node);
  }
  return need;
}

// Reading pays only if the drafter goes on being needed, which nobody knows. So as in renting skis,
// it waits until doing without has cost as much. In a long copy it never has, and is not read.
bool Planner::worth_catching_up(const PlanRequest& request, const DraftStep& step) {
  Backlog& backlog = request.backlogs[step.drafter];
  backlog.need += step.need;
  return backlog.need >= rate_ * budget_.reading_ms(step.drafter, unread(request, step.drafter));
}

bool Planner::try_step(const PlanRequest& request, int drafter) {
  if (contains(declined_, drafter)) return false;
  const double need = find_frontier(request, drafter);
  if (frontier_.empty()) return false;
  const DraftStep step = {drafter, !contains(candidates_[0].asked, drafter), need};

  // A new text is a new chance for a drafter that did badly on the last one.
  const bool obliged = request.rows || (request.first_round && step.first);
  const bool worthwhile =
      budget_.cost().measured()
          ? (!step.first || worth_catching_up(request, step)) && budget_.worth_taking(step, rate_)
          : count_of(steps_) < kStepsBeforeCosts;
  if (!obliged && !worthwhile) {
    declined_ |= 1U << drafter;
    return false;
  }
  expand(request, step);
  return true;
}

void Planner::expand(const PlanRequest& request, const DraftStep& step) {
  DraftSession& session = *request.sessions[step.drafter];
  double started = clock_();
  if (step.first) {
    session.catch_up(request.tokens);
    const double caught_up = clock_();
    budget_.observe_reading(step.drafter, unread(request, step.drafter), caught_up - started);
    request.backlogs[step.drafter] = {.length = count_of(request.tokens)};
    catch_up_ms_ += caught_up - std::exchange(started, caught_up);
  }
  session.expand({request.tokens, frontier_, candidates_, step.drafter, request.steering,
                  request.chain ? request.rows : std::nullopt});
  double ms = clock_() - started;

  for (const int node : frontier_) {
    candidates_.mark_asked(node, step.drafter);
    budget_.acceptance().weigh(candidates_, node);
  }
  for (const int node : candidates_.take_revised()) budget_.acceptance().weigh(candidates_, node);
  const TreeOption before = best_;
  rebuild(request);
  if (constraint_ != nullptr) {
    started = clock_();
    apply_constraint(request);
    ms += clock_() - started;
  }
  const double gain = best_.expected - before.expected - rate_ * (best_.cost_ms - before.cost_ms);
  steps_.push_back({step, gain, ms, !budget_.pays(step, rate_)});
}

// A step is also credited with what the same drafter's later steps netted, since it led to them.
// Of their losses it bears at most one step's, since drafting could have stopped, and none of a
// trial's, which is the price of learning.
void Planner::report_steps() {
  std::array<double, kMaxDrafters> later = {};
  for (int at = count_of(steps_) - 1; at >= 0; --at) {
    const TakenStep& taken = steps_[at];
    double& net = later[taken.step.drafter];
    budget_.observe_step(taken.step, taken.gain + net, taken.ms);
    net += taken.gain - rate_ * taken.ms;
    net = std::max(net, taken.trial ? 0 : -rate_ * taken.ms);
  }
}

}  // namespace kapitsa
