// What the calibration text shows of one input of a model's products.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace kapitsa::calibration {

// How the error of rounding each column is passed on to later ones, within one block of columns.
// See cpu::RoundingTask.
struct Feedback {
  int first = 0;
  int columns = 0;
  std::vector<float> shares;
  std::vector<float> costs;
};

// An error e in an output's weights costs e H e', where H is the mean of x' x over the inputs x.
// This keeps the blocks on H's diagonal, which hold most of the gain for a small part of the work.
//
// Threads divide blocks and never a sum, so their number changes no bit.
class InputStatistics {
 public:
  // `weight_sizes` is the RMS of each column of the matrices that read this input. `in` must
  // outlive the object.
  InputStatistics(Rows in, std::span<const float> weight_sizes, const cpu::Kernels& kernels,
                  cpu::ThreadPool& pool);

  // Those of the input's Rotation.
  const std::vector<float>& factors() const { return factors_; }

  // For weights that read all of the rows.
  std::vector<Feedback> feedback();
  // For an expert that reads these. The fewer they are, the more it is like the others.
  std::vector<Feedback> feedback(int first_row, int rows);

 private:
  using Gram = std::vector<float>;

  void weigh_rows();
  void choose_factors(std::span<const float> weight_sizes);
  Gram gram(const Feedback& block, int first_row, int rows, int step) const;
  void factorize(Gram& gram, Feedback& block) const;

  Rows in_;
  const cpu::Kernels& kernels_;
  cpu::ThreadPool& pool_;
  std::vector<float> row_weights_;
  std::vector<float> factors_;
  std::vector<Feedback> blocks_;  // their places only
  std::vector<Gram> pooled_;      // for each block: that of a sample of all rows
};

}  // namespace kapitsa::calibration
