#include "kflash/step_value.h"

#include <algorithm>
#include <cmath>

namespace kapitsa {
namespace {

constexpr float kFewestSamples = 3;
constexpr float kMostSamples = 32;
constexpr int kDeclinesPerProbe = 32;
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

int StepValue::need_of(const DraftStep& step) {
  return std::min(static_cast<int>(step.need * kNeeds), kNeeds - 1);
}

bool StepValue::pays(const DraftStep& step, double rate) const {
  const int kind = step.first ? 1 : 0;
  const double price = rate * ms_[kind];
  const Gain& gain = gains_[kind][need_of(step)];
  return price < kNegligibleTokens * step.batch ||
         (gain.samples >= kFewestSamples && gain.tokens > price);
}

bool StepValue::worth_taking(const DraftStep& step, double rate) {
  Gain& gain = gain_of(step);
  return pays(step, rate) || gain.samples < kFewestSamples || ++gain.declined >= kDeclinesPerProbe;
}

void StepValue::record(const DraftStep& step, double gain, double ms, double rate) {
  Gain& known = gain_of(step);
  // After a long pause the old samples say little.
  if (known.declined >= kDeclinesPerProbe) known.samples = std::min(known.samples, kFewestSamples);
  known.declined = 0;
  known.samples = std::min(known.samples + 1, kMostSamples);
  known.tokens += (static_cast<float>(gain) - known.tokens) / known.samples;
  follow(ms_[step.first ? 1 : 0], ms);
  if (!step.first) return;
  constexpr double kDecay = 1 - 1 / kMostSamples;
  recent_profit_ = kDecay * recent_profit_ + gain - rate * usual_ms(true);
  recent_need_ = kDecay * recent_need_ + step.need * step.batch;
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
  for (auto& gains : gains_) {
    for (Gain& gain : gains) {
      require(std::isfinite(gain.tokens) && gain.samples >= 0 && gain.samples <= kMostSamples,
              "a stored step gain is out of range");
      gain.declined = 0;
    }
  }
}

}  // namespace kapitsa
