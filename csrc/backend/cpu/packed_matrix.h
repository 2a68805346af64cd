#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace kapitsa::cpu {

// Weights in the panels that kernels.h describes. The layout is the same for every instruction set.
class PackedMatrix final : public Matrix {
 public:
  static size_t bytes_needed(MatrixShape shape);

  // Reads and packs a slice at a time, so the canonical form is never resident. `memory` is zeroed.
  PackedMatrix(MatrixShape shape, Buffer memory, const RowReader& read, ThreadPool& pool);

  int panels() const { return static_cast<int>(ceil_div(shape().rows, kPanel)); }
  const std::byte* panel(int index) const { return memory_.get() + index * panel_bytes_; }

  // One output's weights, as floats.
  void unpack_row(int row, float* out) const;

 private:
  void pack_row(int row, const std::byte* values, const std::byte* scales);

  Buffer memory_;
  size_t panel_bytes_;
};

}  // namespace kapitsa::cpu
