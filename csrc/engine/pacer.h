#pragma once

#include <algorithm>

namespace kapitsa {

// Sizes the pieces in which a prompt is read, so that control returns to the caller a few times a
// second on any machine. The size may follow the clock because it never changes a result.
class Pacer {
 public:
  int rows() const { return rows_; }

  void record(int rows, double ms) {
    if (rows < rows_ && ms < kTargetMs) return;  // the end of a prompt says little
    const double fitting = std::min(rows * kTargetMs / std::max(ms, 1e-3), 4.0 * rows);
    rows_ = std::clamp(static_cast<int>(fitting), 1, kMostRows);
    if (rows_ > kTile) rows_ -= rows_ % kTile;
  }

 private:
  static constexpr double kTargetMs = 350;
  static constexpr int kTile = 16;
  static constexpr int kMostRows = 256;

  int rows_ = 8;
};

}  // namespace kapitsa
