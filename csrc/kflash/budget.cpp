#include "kflash/budget.h"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/check.h"
#include "base/checksum.h"
#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int kNarrowRows = 8;
constexpr int kRoundsBeforeRate = 8;
constexpr double kRateDecay = 1 - 1.0 / 24;
constexpr int kChoicesPerProbe = 24;
constexpr uint64_t kFormat = 1;  // the checksum's key, so that another format reads as damage

uint64_t seal(std::string_view bytes) { return checksum(std::as_bytes(std::span(bytes)), kFormat); }

}  // namespace

KfBudget::KfBudget() : counts_(kMaxTreeRows) {
  std::iota(counts_.begin(), counts_.end(), 1);
  update_allowed();
}

TreeOption KfBudget::best_of(std::span<const TreeOption> options, std::optional<double> rate) {
  return *std::ranges::max_element(options, {}, [rate](const TreeOption& option) {
    return rate ? option.expected - *rate * option.cost_ms : option.expected / option.cost_ms;
  });
}

void KfBudget::set_rows(std::span<const int> counts) {
  require(!counts.empty(), "set_rows needs at least one row count");
  for (const int count : counts) {
    require(count >= 1 && count <= kMaxTreeRows, "row counts run from 1 to ", kMaxTreeRows,
            ", not ", count);
  }
  counts_.assign(counts.begin(), counts.end());
  update_allowed();
}

void KfBudget::set_wide(int capacity) {
  require(capacity >= 0 && capacity <= kMaxTreeRows, "the wide capacity runs from 0 to ",
          kMaxTreeRows, " rows, not ", capacity);
  wide_ = capacity;
  update_allowed();
}

void KfBudget::update_allowed() {
  allowed_ = {1};
  for (int rows = 2; rows <= std::max(kNarrowRows, wide_); ++rows) {
    if (std::ranges::count(counts_, rows) > 0) allowed_.push_back(rows);
  }
}

int KfBudget::next_allowed(int rows) const {
  const auto next = std::ranges::upper_bound(allowed_, rows);
  return next == allowed_.end() ? allowed_.back() : *next;
}

float KfBudget::calibrated(int drafter, float raw, int depth) const {
  return calibrations_[drafter](raw, depth);
}

template <typename Visit>
void KfBudget::for_each_opinion(const Candidates& candidates, int parent, Visit visit) const {
  const auto opinions_of = [&](int child) {
    const Candidate& node = candidates[child];
    Opinions opinions = {.asked = candidates[parent].asked, .offered = node.offered};
    for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
      if (!contains(node.offered, drafter)) continue;
      opinions.rate[drafter] = calibrated(drafter, node.raw[drafter], node.depth);
    }
    return opinions;
  };
  float first = 0;
  float second = 0;
  candidates.for_each_child(parent, [&](int child) {
    const float rate = std::ranges::max(opinions_of(child).rate);
    second = std::max(second, std::min(first, rate));
    first = std::max(first, rate);
  });
  candidates.for_each_child(parent, [&](int child) {
    Opinions opinions = opinions_of(child);
    opinions.rival = std::ranges::max(opinions.rate) == first ? second : first;
    visit(child, opinions);
  });
}

void KfBudget::weigh(Candidates& candidates, int parent) const {
  float total = 0;
  for_each_opinion(candidates, parent, [&](int child, const Opinions& opinions) {
    const bool alone = std::has_single_bit(opinions.asked);
    candidates[child].probability = alone ? std::ranges::max(opinions.rate) : blend_(opinions);
    total += candidates[child].probability;
  });
  if (total > 1) {  // at most one of them can be right
    candidates.for_each_child(parent, [&](int child) { candidates[child].probability /= total; });
  }
}

TreeOption KfBudget::best(std::span<const double> weights, int context, double spent_ms) const {
  if (!cost_.measured()) spent_ms = 0;  // costs are not in milliseconds yet
  std::array<TreeOption, kMaxTreeRows> options;
  size_t count = 0;
  int filled = 0;
  double expected = 0;
  for (const int rows : allowed_) {
    for (; filled < std::min(rows, count_of(weights)); ++filled) expected += weights[filled];
    options[count++] = {rows, expected, spent_ms + cost_(rows, context)};
    if (filled == count_of(weights)) break;
  }
  return best_of({options.data(), count}, rate());
}

int KfBudget::choose(std::span<const double> weights, int context, double spent_ms) {
  const int rows = best(weights, context, spent_ms).rows;
  if (weights.size() == 1 || ++choices_ % kChoicesPerProbe != 0) return rows;
  const bool go_up = rows == 1 || choices_ / kChoicesPerProbe % 2 == 1;
  if (go_up) return rows < count_of(weights) ? next_allowed(rows) : rows;
  return *std::prev(std::ranges::lower_bound(allowed_, rows));
}

bool KfBudget::worth_taking(const DraftStep& step, double rate) {
  if (step.first && calibrations_[step.drafter].improving()) return true;
  return steps_[step.drafter].worth_taking(step, rate);
}

void KfBudget::observe_step(const DraftStep& step, double gain, double ms) {
  steps_[step.drafter].record(step, gain, ms);
  steps_ms_ += steps_[step.drafter].usual_ms(step.first);
}

void KfBudget::learn_children(const Candidates& candidates, int parent, Token choice) {
  const DrafterSet asked = candidates[parent].asked;
  if (!std::has_single_bit(asked)) {
    for_each_opinion(candidates, parent, [&](int child, const Opinions& opinions) {
      blend_.record(opinions, candidates[child].token == choice);
    });
  }
  for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
    if (!contains(asked, drafter)) continue;
    Calibration& calibration = calibrations_[drafter];
    const Candidate* favourite = nullptr;
    candidates.for_each_child(parent, [&](int child) {
      const Candidate& node = candidates[child];
      if (!contains(node.offered, drafter)) return;
      calibration.record(node.raw[drafter], node.depth, node.token == choice);
      if (favourite == nullptr || node.raw[drafter] >= favourite->raw[drafter]) favourite = &node;
    });
    if (favourite != nullptr &&
        calibration.watch(favourite->raw[drafter], favourite->depth, favourite->token == choice)) {
      steps_[drafter].forget_gains();
    }
  }
}

void KfBudget::observe(const Candidates& candidates, const RoundOutcome& outcome) {
  int node = 0;
  for (const Token choice : outcome.choices) {
    if (node < 0) break;
    learn_children(candidates, node, choice);
    node = candidates.find_child(node, choice);
  }
  for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
    if (contains(candidates[0].asked, drafter)) calibrations_[drafter].refit();
  }

  // A tree that falls between two counts costs what the larger one does.
  const int billed = std::max(outcome.rows, next_allowed(outcome.rows - 1));
  cost_.record(billed, outcome.context, outcome.verify_ms);
  if (outcome.pinned) return;
  // One stall must not pass for a slow machine.
  const double usual = cost_(billed, outcome.context);
  const double ms =
      std::min(outcome.verify_ms, 4 * usual) + std::min(outcome.draft_ms, 4 * (usual + steps_ms_));
  steps_ms_ = 0;
  const auto tokens = static_cast<double>(outcome.choices.size());
  recent_tokens_ = kRateDecay * recent_tokens_ + tokens;
  recent_expected_ = kRateDecay * recent_expected_ + outcome.expected.value_or(tokens);
  recent_ms_ = kRateDecay * recent_ms_ + ms;
  ++rounds_;
}

std::optional<double> KfBudget::rate() const {
  return rounds_ < kRoundsBeforeRate ? std::nullopt : early_rate();
}

std::optional<double> KfBudget::early_rate() const {
  if (recent_ms_ <= 0) return std::nullopt;
  return std::min(recent_tokens_, recent_expected_) / recent_ms_;
}

// The rate is left out: it belongs to the text at hand.
std::string KfBudget::save() const {
  ByteWriter out;
  for (const Calibration& calibration : calibrations_) calibration.save(out);
  for (const StepValue& step : steps_) step.save(out);
  blend_.save(out);
  cost_.save(out);

  ByteWriter sealed;
  sealed.put(seal(out.bytes()));
  sealed.put_text(out.bytes());
  return sealed.bytes();
}

bool KfBudget::load(std::string_view bytes) {
  KfBudget loaded = *this;
  try {
    ByteReader sealed(bytes);
    const auto expected = sealed.get<uint64_t>();
    const std::string_view body = sealed.get_text();
    if (!sealed.done() || seal(body) != expected) return false;

    ByteReader in(body);
    for (Calibration& calibration : loaded.calibrations_) calibration.load(in);
    for (StepValue& step : loaded.steps_) step.load(in);
    loaded.blend_.load(in);
    loaded.cost_.load(in);
  } catch (const Error&) {
    return false;
  }
  *this = std::move(loaded);
  return true;
}

}  // namespace kapitsa
