// Turns a checkpoint's weights into q4g64 or q6g64, for an input that is rotated. The levels are
// evenly spaced: levels fitted to a bell curve err less, but would halve a product's speed on AVX2.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "model/calibration/input_statistics.h"

namespace kapitsa::calibration {

// A matrix of the checkpoint.
struct Original {
  std::string name;   // in the native file
  std::string label;  // in the checkpoint, for errors
  MatrixShape shape;  // of floats
  // Gives these rows. It is called from several threads at once.
  std::function<void(int first, int count, std::byte* values)> read;
};

// Adds each column's mean square, over a sample of the rows.
void add_column_squares(const Original& original, std::span<float> squares);

struct Rounder {
  const cpu::Kernels* kernels;
  const Original* original;
  DType type;
  std::span<const float> factors;      // of the input's Rotation
  std::span<const Feedback> feedback;  // without any, each weight goes to its nearest code

  // A RowReader. A row's codes do not depend on the other rows.
  void operator()(int first, int count, std::byte* values, std::byte* scales) const;
};

}  // namespace kapitsa::calibration
