#include "kflash/step_value.h"

#include <algorithm>
#include <cmath>

namespace kapitsa {
namespace {

// The tokens that a kind of step may lose, for one sequence, before it is given up. The past also
// fades a little whenever the step is declined, so it is tried again now and then.
constexpr double kLuck = 1;
constexpr double kDecayPerStep = 1 - 1.0 / 32;
constexpr double kDecayPerDecline = 1 - 1.0 / 128;
constexpr double kShareForProbes = 0.01;
constexpr int kFewTokens = 4;  // a step reads this many missed tokens at no further cost

// Updates a running estimate of a time. Other processes can slow a step but never speed it up, so a
// much lower reading is believed at once, and a high one is capped.
void follow(double& usual, double ms) {
  if (usual <= 0 || ms < usual / 2) {
    usual = std::max(ms, 0.0);
  } else {
    usual += 0.1 * (std::min(ms, 2 * usual) - usual);
  }
}

}  // namespace

// Whether the step would pay if the past ones had gained `luck` more tokens in all.
bool StepValue::pays_with(double luck, const DraftStep& step, double rate) const {
  const double price = rate * usual_ms(step.first);
  const Gains& past = gains_[step.first ? 1 : 0];
  return price < kNegligibleTokens * step.batch ||
         (past.tokens + luck) * step.need * step.need > price * past.squared_need;
}

void StepValue::decay(const DraftStep& step, double factor) {
  Gains& past = gains_[step.first ? 1 : 0];
  past = {factor * past.tokens, factor * past.squared_need};
}

bool StepValue::pays(const DraftStep& step, double rate) const { return pays_with(0, step, rate); }

bool StepValue::worth_taking(const DraftStep& step, double rate) {
  // The luck of a sum grows as the root of its terms.
  if (pays_with(kLuck * std::sqrt(step.batch), step, rate)) return true;
  decay(step, kDecayPerDecline);
  return false;
}

void StepValue::record(const DraftStep& step, double gain, double ms, double rate) {
  decay(step, kDecayPerStep);
  Gains& past = gains_[step.first ? 1 : 0];
  past.tokens += gain;
  past.squared_need += step.need * step.need;
  follow(ms_[step.first ? 1 : 0], ms);
  if (!step.first) return;
  recent_profit_ = kDecayPerStep * recent_profit_ + gain - rate * usual_ms(true);
  recent_need_ = kDecayPerStep * recent_need_ + step.need * step.batch;
}

std::optional<double> StepValue::profit() const {
  return recent_need_ > 0 ? std::optional(recent_profit_ / recent_need_) : std::nullopt;
}

bool StepValue::saved_for_probe(int batch, double price) {
  savings_ += kShareForProbes * batch;
  if (savings_ < price) return false;
  savings_ = 0;
  forget_gains();
  return true;
}

double StepValue::reading_ms(int tokens) const {
  return tokens > kFewTokens ? std::min(tokens, kLongestDraftWindow) * token_ms_ : 0;
}

void StepValue::record_reading(int tokens, double ms) {
  if (tokens > 2 * kFewTokens) follow(token_ms_, ms / std::min(tokens, kLongestDraftWindow));
}

void StepValue::forget_gains() {
  gains_ = {};
  recent_profit_ = recent_need_ = 0;
}

void StepValue::save(ByteWriter& out) const {
  out.put(gains_);
  out.put(ms_);
  for (const double value : {token_ms_, recent_profit_, recent_need_, savings_}) out.put(value);
}

void StepValue::load(ByteReader& in) {
  gains_ = in.get<decltype(gains_)>();
  ms_ = in.get<decltype(ms_)>();
  for (double* value : {&token_ms_, &recent_profit_, &recent_need_, &savings_}) {
    *value = in.get<double>();
    require(std::isfinite(*value), "a stored step value is not finite");
  }
  for (const double ms : {ms_[0], ms_[1], token_ms_})
    require(ms >= 0 && ms < 1e9, "a stored step time is out of range");
  for (const auto [tokens, squared_need] : gains_) {
    require(std::isfinite(tokens) && squared_need >= 0 && squared_need < 1e9,
            "a stored step gain is out of range");
  }
}

}  // namespace kapitsa
