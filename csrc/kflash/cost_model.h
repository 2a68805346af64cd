#pragma once

#include <array>

#include "base/bytes.h"

namespace kapitsa {

// The time of a target pass on this machine, by rows and context length:
//
//   one row + a slope for each stretch of further rows + context * (a + b * rows)
//
// A Kalman filter fits it. So a size that was never tried borrows from its neighbours, and when
// the whole machine slows down, all sizes move together and not just the one in use.
class CostModel {
 public:
  // Until the first measurement, costs are a guess at the shape, in arbitrary units.
  CostModel();

  double operator()(int rows, int context) const;
  void record(int rows, int context, double ms);
  bool measured() const { return measured_; }

  void save(ByteWriter& out) const;
  void load(ByteReader& in);

 private:
  static constexpr std::array<int, 15> kKnots = {1,  2,  3,  4,  5,  6,  7, 8,
                                                 10, 12, 16, 24, 32, 48, 64};
  static constexpr int kTerms = kKnots.size() + 2;
  using Vector = std::array<double, kTerms>;

  static Vector features(int rows, int context);
  void reset_uncertainty(double confidence);
  void rescale(double factor);
  void drift();

  Vector terms_ = {};
  std::array<Vector, kTerms> covariance_ = {};
  bool measured_ = false;
  int slow_streak_ = 0;
};

}  // namespace kapitsa
