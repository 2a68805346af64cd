#include "kflash/step_value.h"

#include <algorithm>
#include <cmath>

namespace kapitsa {
namespace {

constexpr double kNegligibleTokens = 0.01;
constexpr float kFewestSamples = 3;
constexpr float kMostSamples = 32;
constexpr int kDeclinesPerProbe = 32;
constexpr int kFewTokens = 4;      // so many are read within a step
constexpr int kMostTokens = 1024;  // and a drafter skips what is older

// Time is lost to other processes but never won from them, so high readings count for less.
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
  return price < kNegligibleTokens || (gain.samples >= kFewestSamples && gain.tokens > price);
}

bool StepValue::worth_taking(const DraftStep& step, double rate) {
  Gain& gain = gain_of(step);
  return pays(step, rate) || gain.samples < kFewestSamples || ++gain.declined >= kDeclinesPerProbe;
}

void StepValue::record(const DraftStep& step, double gain, double ms) {
  Gain& known = gain_of(step);
  // After a long pause the old samples say little.
  if (known.declined >= kDeclinesPerProbe) known.samples = std::min(known.samples, kFewestSamples);
  known.declined = 0;
  known.samples = std::min(known.samples + 1, kMostSamples);
  known.tokens += (static_cast<float>(gain) - known.tokens) / known.samples;
  follow(ms_[step.first ? 1 : 0], ms);
}

double StepValue::reading_ms(int tokens) const {
  return tokens > kFewTokens ? std::min(tokens, kMostTokens) * token_ms_ : 0;
}

void StepValue::record_reading(int tokens, double ms) {
  if (tokens > 2 * kFewTokens) follow(token_ms_, ms / std::min(tokens, kMostTokens));
}

void StepValue::forget_gains() { gains_ = {}; }

void StepValue::save(ByteWriter& out) const {
  out.put(gains_);
  out.put(ms_);
  out.put(token_ms_);
}

void StepValue::load(ByteReader& in) {
  gains_ = in.get<decltype(gains_)>();
  ms_ = in.get<decltype(ms_)>();
  token_ms_ = in.get<double>();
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
