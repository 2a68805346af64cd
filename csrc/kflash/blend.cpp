#include "kflash/blend.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr int kRival = kMaxDrafters;
constexpr int kConstant = kMaxDrafters + 1;
constexpr float kStepSize = 0.15F;
constexpr float kLeastSquaredGradient = 2;   // damps the first steps
constexpr float kMostSquaredGradient = 400;  // so that learning never stops

}  // namespace

uint16_t Blend::pattern(const Opinions& opinions) {
  return static_cast<uint16_t>(opinions.asked << kMaxDrafters | opinions.offered);
}

Blend::Vector Blend::features(const Opinions& opinions) {
  Vector features = {};
  for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
    const float rate = opinions.rate[drafter];
    if (contains(opinions.offered, drafter)) features[drafter] = std::log(rate / (1 - rate));
  }
  features[kRival] = -std::log(1 - opinions.rival);
  features[kConstant] = 1;
  return features;
}

Blend::Regression Blend::prior(const Opinions& opinions) {
  const auto voices = static_cast<float>(std::popcount(opinions.offered));
  Regression regression = {};
  regression.weights.fill(1 / std::sqrt(voices));
  regression.weights[kRival] = -0.3F;
  regression.weights[kConstant] = voices - 1;
  regression.squared_gradients.fill(kLeastSquaredGradient);
  return regression;
}

float Blend::predict(const Vector& weights, const Vector& features) {
  const float sum = std::inner_product(weights.begin(), weights.end(), features.begin(), 0.0F);
  return 1 / (1 + std::exp(-std::clamp(sum, -12.0F, 6.0F)));
}

float Blend::operator()(const Opinions& opinions) const {
  const auto found = regressions_.find(pattern(opinions));
  return predict(found == regressions_.end() ? prior(opinions).weights : found->second.weights,
                 features(opinions));
}

// One step of AdaGrad on the log loss.
void Blend::record(const Opinions& opinions, bool accepted) {
  Regression& fit = regressions_.try_emplace(pattern(opinions), prior(opinions)).first->second;
  const Vector inputs = features(opinions);
  const float error = (accepted ? 1.0F : 0.0F) - predict(fit.weights, inputs);
  for (int index = 0; index < count_of(inputs); ++index) {
    const float gradient = error * inputs[index];
    float& squared = fit.squared_gradients[index];
    squared = std::min(squared + gradient * gradient, kMostSquaredGradient);
    fit.weights[index] += kStepSize * gradient / std::sqrt(squared);
  }
}

void Blend::save(ByteWriter& out) const {
  out.put(static_cast<uint32_t>(regressions_.size()));
  for (const auto& [key, regression] : regressions_) {
    out.put(key);
    out.put(regression);
  }
}

void Blend::load(ByteReader& in) {
  regressions_.clear();
  for (auto left = in.get<uint32_t>(); left > 0; --left) {
    const auto key = in.get<uint16_t>();
    const auto regression = in.get<Regression>();
    require(std::ranges::all_of(regression.weights, [](float x) { return std::abs(x) < 1e4F; }) &&
                std::ranges::all_of(regression.squared_gradients, [](float x) { return x >= 1; }),
            "a stored blend weight is out of range");
    regressions_[key] = regression;
  }
}

}  // namespace kapitsa
