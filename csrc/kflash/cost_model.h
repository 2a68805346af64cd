#pragma once

#include <array>

#include "base/bytes.h"

namespace kapitsa {

// What a pass has to do.
struct Load {
  int sequences = 0;
  int rows = 0;
  double context = 0;      // summed over the sequences
  double row_context = 0;  // and over their rows beyond the first

  Load with(int own_rows, int own_context) const {
    return {sequences + 1, rows + own_rows, context + own_context,
            row_context + static_cast<double>(own_context) * (own_rows - 1)};
  }
};

// The time of a target pass on this machine:
//
//   one row + a slope for each stretch of further rows + c * further sequences
//           + for each sequence, its context * (a + b * its further rows)
//
// A Kalman filter fits it. So a size that was never tried borrows from its neighbours, and when
// the whole machine slows down, all sizes move together and not just the one in use.
class CostModel {
 public:
  // Until the first measurement, costs are a guess at the shape, in arbitrary units.
  CostModel();

  double operator()(const Load& load) const;
  double operator()(int rows, int context) const { return (*this)(Load{}.with(rows, context)); }
  double per_row_of_context(int context) const { return terms_[kTerms - 1] * context / 1000; }
  void record(const Load& load, double ms);
  bool measured() const { return measured_; }

  void save(ByteWriter& out) const;
  void load(ByteReader& in);

 private:
  static constexpr std::array<int, 15> kKnots = {1,  2,  3,  4,  5,  6,  7, 8,
                                                 10, 12, 16, 24, 32, 48, 64};
  static constexpr int kTerms = kKnots.size() + 3;
  using Vector = std::array<double, kTerms>;

  static Vector features(const Load& load);
  void reset_uncertainty(double confidence);
  void rescale(double factor);
  void drift();

  Vector terms_ = {};
  std::array<Vector, kTerms> covariance_ = {};
  bool measured_ = false;
  int slow_streak_ = 0;
};

}  // namespace kapitsa
