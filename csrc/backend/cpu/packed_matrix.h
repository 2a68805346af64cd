#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace kapitsa::cpu {

// Weights in the panels that kernels.h describes. The layout is the same for every instruction set.
// Each part of a stack starts a new panel.
class PackedMatrix final : public Matrix {
 public:
  static size_t bytes_needed(MatrixShape shape, int parts);

  // Reads and packs a slice at a time, so the canonical form is never resident. `memory` is zeroed.
  PackedMatrix(MatrixShape shape, int parts, Buffer memory, const RowReader& read,
               ThreadPool& pool);

  size_t panel_bytes() const { return panel_bytes_; }
  int panels_per_part() const { return static_cast<int>(ceil_div(part_rows(), kPanel)); }
  std::byte* panel(int part, int index) const {
    return memory_.get() + (part * panels_per_part() + index) * panel_bytes_;
  }

  // The weights of one output of the first part, as floats.
  void unpack_row(int row, float* out) const;

 private:
  void pack_row(int row, const std::byte* values, const std::byte* scales) const;

  Buffer memory_;
  size_t panel_bytes_;
};

inline const PackedMatrix& packed(const Matrix& matrix) {
  return static_cast<const PackedMatrix&>(matrix);
}

}  // namespace kapitsa::cpu
