#pragma once

#include <array>

#include "base/bytes.h"

namespace kapitsa {

// Maps one drafter's probabilities to acceptance rates. For each depth it keeps a piecewise linear
// curve that never falls, so siblings keep their order. It starts as the identity.
class Calibration {
 public:
  Calibration() { refit(); }

  float operator()(float raw, int depth) const;

  // One guess whose parent was accepted. It shows in the curves after refit().
  void record(float raw, int depth, bool accepted);
  void refit();

  // Takes the fate of the drafter's first choice, and forgets most of the past once a run of them
  // is too unlikely under the curves: the text or the drafter has changed. Returns true then.
  bool watch(float raw, int depth, bool accepted);

  // Whether the latest first choices did much better than the curves said.
  bool improving() const { return evidence_better_ > 1.5; }

  void save(ByteWriter& out) const { out.put(counts_); }
  void load(ByteReader& in);

 private:
  static constexpr int kDepths = 4;  // deeper nodes share the last curve
  static constexpr std::array<float, 14> kKnots = {0.0F, 0.02F, 0.05F, 0.1F, 0.2F, 0.3F,  0.4F,
                                                   0.5F, 0.6F,  0.7F,  0.8F, 0.9F, 0.96F, 1.0F};
  struct Count {
    float accepted = 0;
    float tested = 0;

    void limit(float most);
  };
  using Counts = std::array<Count, kKnots.size()>;
  using Curve = std::array<float, kKnots.size()>;

  // `raw` lies between knots `below` and `below` + 1, this fraction of the way.
  struct Place {
    int below;
    float fraction;
  };
  static Place locate(float raw);
  static Curve fit(const Counts& counts, const Curve& prior, float prior_weight);

  std::array<Counts, kDepths> counts_ = {};
  std::array<Curve, kDepths> curves_ = {};
  double evidence_better_ = 0;
  double evidence_worse_ = 0;
};

}  // namespace kapitsa
