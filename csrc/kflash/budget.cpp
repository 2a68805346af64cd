#include "kflash/budget.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/check.h"
#include "base/checksum.h"
#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int kNarrowRows = 8;
constexpr int kRoundsBeforeRate = 8;
constexpr double kRateDecay = 1 - 1.0 / 24;
constexpr int kChoicesPerProbe = 24;
constexpr int kPassesThatATimeLasts = 64;
constexpr double kClearlyMoreTokens = 1.5;
constexpr double kClearlyFaster = 0.9;
constexpr uint64_t kFormat = 5;  // the checksum's key, so that another format reads as damage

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

Load KfBudget::billed(Load load) const {
  load.rows = std::max(load.rows, next_allowed(load.rows - 1));
  return load;
}

void KfBudget::set_batch_size(int sequences) {
  if (std::exchange(batch_size_, sequences) == sequences) return;
  recent_tokens_ = recent_expected_ = recent_ms_ = 0;
  rounds_ = 0;
}

RowAllocation KfBudget::sizes(std::span<const DraftedTree> trees, const Batch& others,
                              double spent_ms) const {
  // Until the first measurement, costs are not in milliseconds.
  return {trees, others, allowed_, cost_, cost_.measured() ? spent_ms : 0, rate().value_or(0)};
}

TreeOption KfBudget::best(std::span<DraftedTree> trees, const Batch& others) const {
  const RowAllocation allocation = sizes(trees, others, 0);
  const TreeOption best = best_of(allocation.options(), rate());
  allocation.assign(best, trees);
  return best;
}

// What further rows could gain a pass if all were accepted, in tokens less the price of their time.
double KfBudget::most_gain(const Load& load, double rate) const {
  const double plain_ms = cost_(billed(load));
  double most = 0;
  Load wider = load;
  for (const int rows : allowed_) {
    if (rows <= load.rows) continue;
    wider.rows = rows;
    most = std::max(most, rows - load.rows - rate * (cost_(wider) - plain_ms));
  }
  return most;
}

void KfBudget::allocate_rows(std::span<DraftedTree> trees, const Batch& others, double spent_ms) {
  const RowAllocation allocation = sizes(trees, others, spent_ms);
  const std::span<const TreeOption> options = allocation.options();
  const int rows = best_of(options, rate()).rows;
  auto chosen = std::ranges::find(options, rows, &TreeOption::rows);
  if (options.size() > 1 && ++choices_ % kChoicesPerProbe == 0) {
    const bool go_up = chosen == options.begin() || choices_ / kChoicesPerProbe % 2 == 1;
    chosen = go_up ? std::min(chosen + 1, options.end() - 1) : chosen - 1;
  }
  // A small gain may be only an error in the cost of a pass without guesses, so that is timed too.
  const bool small_gain = chosen->expected < kClearlyMoreTokens * options[0].expected;
  const bool stale = passes_ > timed_until_[next_allowed(options[0].rows - 1)];
  if (small_gain && stale && cost_.measured()) chosen = options.begin();
  allocation.assign(*chosen, trees);
}

int KfBudget::choose(std::span<const double> weights, int context, double spent_ms) {
  DraftedTree tree = {weights, context};
  allocate_rows({&tree, 1}, {}, spent_ms);
  return tree.rows;
}

size_t KfBudget::class_of(int batch) {
  return std::ranges::lower_bound(kLargestOfClass, std::min(batch, kMaxTreeRows)) -
         kLargestOfClass.begin();
}

// A sudden run of good guesses suggests that the text has changed, so the drafter is asked whatever
// its record, unless a cheaper one has most of the guesses already, as in a copy. That is done only
// for a sequence that runs alone, since a batch's record comes from many texts. For the same reason
// observe_tree() forgets only the record for batches of one.
bool KfBudget::worth_taking(const DraftStep& step, double rate) {
  const bool wanted = step.first && step.batch == 1 && step.need > 0.5;
  if (wanted && acceptance_.of(step.drafter).improving()) return true;
  return value_of(step).worth_taking(step, rate);
}

void KfBudget::observe_step(const DraftStep& step, double gain, double ms, double rate) {
  StepValue& value = value_of(step);
  value.record(step, gain, ms, rate);
  steps_ms_ += value.usual_ms(step.first);
}

bool KfBudget::saved_for_probe(const DraftStep& step, double price) {
  return step.batch > 1 && value_of(step).saved_for_probe(step.batch, price);
}

std::optional<double> KfBudget::profit(int drafter, int batch) const {
  return has_room(batch) ? steps_[class_of(batch)][drafter].profit() : 0;
}

// A sequence that runs alone is assumed to lose the most, a whole token, because its text may
// change at any time and the drafter must then catch up soon.
double KfBudget::loss_without(int drafter, const Load& plain, double rate) const {
  if (plain.rows == 1) return 1;
  const double most = std::min(1.0, most_gain(plain, rate) / plain.sequences);
  return std::clamp(profit(drafter, plain.rows).value_or(most), 0.0, most);
}

void KfBudget::observe(const Candidates& candidates, const RoundOutcome& outcome) {
  observe_tree(candidates, outcome.choices);
  const int tokens = count_of(outcome.choices);
  observe_pass({.load = Load{}.with(outcome.rows, outcome.context),
                .tokens = tokens,
                .expected = outcome.expected.value_or(tokens),
                .draft_ms = outcome.draft_ms,
                .verify_ms = outcome.verify_ms,
                .pinned = outcome.pinned});
}

void KfBudget::observe_tree(const Candidates& candidates, std::span<const Token> choices) {
  const DrafterSet changed = acceptance_.learn(candidates, choices);
  for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
    if (contains(changed, drafter)) steps_[0][drafter].forget_gains();
  }
}

void KfBudget::observe_pass(const PassOutcome& outcome) {
  const Load load = billed(outcome.load);
  // One fast pass moves the cost only a little, so that size is due to be timed again at once.
  const bool as_expected = outcome.verify_ms > kClearlyFaster * cost_(load);
  timed_until_[next_allowed(load.rows - 1)] = as_expected ? passes_ + kPassesThatATimeLasts : 0;
  ++passes_;
  cost_.record(load, outcome.verify_ms);
  const double steps_ms = std::exchange(steps_ms_, 0);
  if (outcome.pinned) return;
  // One stall must not pass for a slow machine.
  const double usual = cost_(load);
  const double ms =
      std::min(outcome.verify_ms, 4 * usual) + std::min(outcome.draft_ms, 4 * (usual + steps_ms));
  recent_tokens_ = kRateDecay * recent_tokens_ + outcome.tokens;
  recent_expected_ = kRateDecay * recent_expected_ + outcome.expected;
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
  acceptance_.save_calibrations(out);
  for (const auto& steps : steps_) {
    for (const StepValue& step : steps) step.save(out);
  }
  acceptance_.save_blend(out);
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
    loaded.acceptance_.load_calibrations(in);
    for (auto& steps : loaded.steps_) {
      for (StepValue& step : steps) step.load(in);
    }
    loaded.acceptance_.load_blend(in);
    loaded.cost_.load(in);
  } catch (const Error&) {
    return false;
  }
  *this = std::move(loaded);
  return true;
}

}  // namespace kapitsa
