#pragma once

#include <algorithm>

namespace kapitsa {

// Sizes the chunks of a prefill, so that control returns to the caller a few times a
// second on any machine. The size may follow the clock because it never changes a result.
class ChunkSizer {
 public:
  explicit ChunkSizer(double target_ms = 350, int fewest_rows = 1)
      : target_ms_(target_ms), fewest_rows_(fewest_rows), rows_(std::max(8, fewest_rows)) {}

  int rows() const { return rows_; }

  void record(int rows, double ms) {
    if (rows < rows_ && ms < target_ms_) return;  // the end of a prompt says little
    const double fitting = std::min(rows * target_ms_ / std::max(ms, 1e-3), 4.0 * rows);
    rows_ = std::clamp(static_cast<int>(fitting), fewest_rows_, kMostRows);
    if (rows_ > kTile) rows_ -= rows_ % kTile;
  }

 private:
  static constexpr int kTile = 16;
  static constexpr int kMostRows = 256;

  double target_ms_;
  int fewest_rows_;
  int rows_;
};

}  // namespace kapitsa
