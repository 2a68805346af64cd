#include "kflash/cost_model.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/numbers.h"

namespace kapitsa {
namespace {

// All as shares of the cost of one row. Context counts in thousands of tokens.
constexpr double kRowGuess = 0.08;
constexpr double kContextGuess = 0.15;
constexpr double kContextRowGuess = 0.02;
constexpr double kSequenceGuess = 0.02;
constexpr double kNoise = 0.06;        // of one measurement
constexpr double kCommonDrift = 0.01;  // of all terms together, per round
constexpr double kOwnDrift = 0.0005;   // of each term by itself
constexpr double kSmallestTerm = 1e-3;

constexpr double kOutlierSigmas = 2.5;
constexpr double kJumpSigmas = 5;
constexpr int kSlowRoundsForJump = 4;

}  // namespace

CostModel::CostModel() {
  terms_.fill(kRowGuess);
  terms_[0] = 1;
  terms_[kTerms - 3] = kSequenceGuess;
  terms_[kTerms - 2] = kContextGuess;
  terms_[kTerms - 1] = kContextRowGuess;
  reset_uncertainty(1);
}

CostModel::Vector CostModel::features(const Load& load) {
  Vector features = {1};
  for (int knot = 1; knot < count_of(kKnots); ++knot) {
    features[knot] = std::clamp(load.rows, kKnots[knot - 1], kKnots[knot]) - kKnots[knot - 1];
  }
  features[kKnots.size() - 1] += std::max(0, load.rows - kKnots.back());
  features[kTerms - 3] = load.sequences - 1;
  features[kTerms - 2] = load.context / 1000;
  features[kTerms - 1] = load.row_context / 1000;
  return features;
}

void CostModel::reset_uncertainty(double confidence) {
  const auto variance = [&](double share) { return std::pow(share * terms_[0] / confidence, 2); };
  for (int i = 0; i < kTerms; ++i) {
    for (int j = 0; j < kTerms; ++j) {
      covariance_[i][j] = 0.1 * terms_[i] * terms_[j];
      // Slopes are alike, and the more so the closer they are.
      if (std::min(i, j) > 0 && std::max(i, j) < count_of(kKnots)) {
        covariance_[i][j] += variance(kRowGuess) * std::pow(0.8, std::abs(i - j));
      }
    }
  }
  covariance_[kTerms - 3][kTerms - 3] += variance(kSequenceGuess);
  covariance_[kTerms - 2][kTerms - 2] += variance(kContextGuess);
  covariance_[kTerms - 1][kTerms - 1] += variance(kContextRowGuess);
}

void CostModel::rescale(double factor) {
  for (double& term : terms_) term *= factor;
  for (Vector& row : covariance_) {
    for (double& entry : row) entry *= factor * factor;
  }
  slow_streak_ = 0;
}

void CostModel::drift() {
  for (int i = 0; i < kTerms; ++i) {
    for (int j = 0; j < kTerms; ++j) {
      covariance_[i][j] += kCommonDrift * kCommonDrift * terms_[i] * terms_[j];
    }
    covariance_[i][i] += std::pow(kOwnDrift * terms_[0], 2);
  }
}

double CostModel::operator()(const Load& load) const {
  const Vector inputs = features(load);
  return std::inner_product(inputs.begin(), inputs.end(), terms_.begin(), 0.0);
}

void CostModel::record(const Load& load, double ms) {
  ms = std::max(ms, 1e-6);
  if (!measured_) rescale(ms / (*this)(load));
  measured_ = true;
  drift();

  const Vector inputs = features(load);
  const double predicted = (*this)(load);
  Vector spread = {};
  double variance = std::pow(kNoise * predicted, 2);
  for (int i = 0; i < kTerms; ++i) {
    spread[i] = std::inner_product(inputs.begin(), inputs.end(), covariance_[i].begin(), 0.0);
    variance += inputs[i] * spread[i];
  }
  const double sigma = std::sqrt(variance);

  // A pass can be slow by accident but not fast, so one very fast pass proves that the level has
  // jumped, and it takes several slow ones.
  const double surprise = (ms - predicted) / sigma;
  slow_streak_ = surprise > kJumpSigmas ? slow_streak_ + 1 : 0;
  if (surprise < -kJumpSigmas || ms < predicted / 4 || slow_streak_ >= kSlowRoundsForJump) {
    rescale(ms / predicted);
    return;
  }

  const double error = std::clamp(surprise, -kOutlierSigmas, kOutlierSigmas) * sigma;
  const double level = terms_[0];
  for (int i = 0; i < kTerms; ++i) {
    const double least = level * (i == 0 ? 0.25 : kSmallestTerm);  // more work is never cheaper
    terms_[i] = std::max(terms_[i] + spread[i] * error / variance, least);
    for (int j = 0; j < kTerms; ++j) covariance_[i][j] -= spread[i] * spread[j] / variance;
  }
}

void CostModel::save(ByteWriter& out) const {
  out.put(static_cast<uint8_t>(measured_));
  out.put(terms_);
}

void CostModel::load(ByteReader& in) {
  measured_ = in.get<uint8_t>() != 0;
  terms_ = in.get<Vector>();
  require(std::ranges::all_of(terms_, [](double term) { return term > 1e-15 && term < 1e9; }),
          "a stored cost is out of range");
  reset_uncertainty(measured_ ? 3 : 1);
}

}  // namespace kapitsa
