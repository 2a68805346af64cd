#include "kflash/calibration.h"

#include <algorithm>
#include <cmath>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr float kMemory = 600;           // outcomes kept for each knot
constexpr float kMemoryAfterChange = 3;  // and what is left of them when a change is detected
constexpr float kIdentityWeight = 2;     // outcomes per knot that the drafter's own figure is worth
constexpr float kOtherDepthsWeight = 24;  // the same, for the curve of all depths together
constexpr double kChangeEvidence = 11;    // a log likelihood ratio
constexpr float kLeast = 0.001F;
constexpr float kMost = 0.995F;

}  // namespace

void Calibration::Count::limit(float most) {
  if (tested <= most) return;
  accepted = std::min(most, accepted * most / tested);
  tested = most;
}

Calibration::Place Calibration::locate(float raw) {
  int below = 0;
  while (below + 2 < count_of(kKnots) && kKnots[below + 1] <= raw) ++below;
  return {below, (raw - kKnots[below]) / (kKnots[below + 1] - kKnots[below])};
}

float Calibration::operator()(float raw, int depth) const {
  const Curve& curve = curves_[std::min(depth, kDepths) - 1];
  const auto [below, fraction] = locate(raw);
  const float rate = std::lerp(curve[below], curve[below + 1], fraction);
  // A trace of the raw value orders siblings where the curve is flat.
  return std::clamp(rate, kLeast, kMost) + kLeast * raw;
}

void Calibration::record(float raw, int depth, bool accepted) {
  Counts& counts = counts_[std::min(depth, kDepths) - 1];
  const auto [below, fraction] = locate(raw);
  const auto add = [accepted](Count& count, float share) {
    count.tested += share;
    if (accepted) count.accepted += share;
    count.limit(kMemory);
  };
  add(counts[below], 1 - fraction);
  add(counts[below + 1], fraction);
}

// Isotonic regression: neighbours that are out of order are pooled until none are.
Calibration::Curve Calibration::fit(const Counts& counts, const Curve& prior, float prior_weight) {
  struct Pool {
    float accepted;
    float tested;
    int end;

    float rate() const { return accepted / tested; }
  };
  std::array<Pool, kKnots.size()> pools = {};
  int used = 0;
  for (int knot = 0; knot < count_of(kKnots); ++knot) {
    Pool pool = {counts[knot].accepted + prior_weight * prior[knot],
                 counts[knot].tested + prior_weight, knot + 1};
    for (; used > 0 && pools[used - 1].rate() > pool.rate(); --used) {
      pool.accepted += pools[used - 1].accepted;
      pool.tested += pools[used - 1].tested;
    }
    pools[used++] = pool;
  }
  Curve curve = {};
  for (int knot = 0, pool = 0; knot < count_of(kKnots); ++knot) {
    if (knot == pools[pool].end) ++pool;
    curve[knot] = pools[pool].rate();
  }
  return curve;
}

void Calibration::refit() {
  Counts all_depths = {};
  for (const Counts& counts : counts_) {
    for (int knot = 0; knot < count_of(kKnots); ++knot) {
      all_depths[knot].accepted += counts[knot].accepted;
      all_depths[knot].tested += counts[knot].tested;
    }
  }
  // A drafter that overrates itself where it was tested is taken to do so everywhere.
  float accepted = 1;
  float claimed = 1;
  for (int knot = 0; knot < count_of(kKnots); ++knot) {
    accepted += all_depths[knot].accepted;
    claimed += all_depths[knot].tested * kKnots[knot];
  }
  Curve prior = kKnots;
  for (float& rate : prior) rate *= std::min(1.0F, accepted / claimed);
  const Curve shared = fit(all_depths, prior, kIdentityWeight);
  for (int depth = 0; depth < kDepths; ++depth) {
    curves_[depth] = fit(counts_[depth], shared, kOtherDepthsWeight);
  }
}

// Two CUSUM tests, against "half of the misses have become hits" and against its opposite.
bool Calibration::watch(float raw, int depth, bool accepted) {
  const double rate = std::clamp<double>((*this)(raw, depth), 0.02, 0.95);
  const auto evidence = [&](double other_rate) {
    return std::log(accepted ? other_rate / rate : (1 - other_rate) / (1 - rate));
  };
  evidence_better_ = std::max(0.0, evidence_better_ + evidence((1 + rate) / 2));
  evidence_worse_ = std::max(0.0, evidence_worse_ + evidence(rate / 2));
  if (std::max(evidence_better_, evidence_worse_) < kChangeEvidence) return false;

  evidence_better_ = evidence_worse_ = 0;
  for (Counts& counts : counts_) {
    for (Count& count : counts) count.limit(kMemoryAfterChange);
  }
  return true;
}

void Calibration::load(ByteReader& in) {
  counts_ = in.get<decltype(counts_)>();
  for (const Counts& counts : counts_) {
    for (const Count& count : counts) {
      require(count.accepted >= 0 && count.accepted <= count.tested && count.tested <= kMemory,
              "a stored acceptance count is out of range");
    }
  }
  refit();
}

}  // namespace kapitsa
