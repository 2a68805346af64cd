#pragma once

#include <cstdlib>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace kapitsa::cpu {

// Zeroed memory for weights, on one node if it is given one. Matrices lie end to end in the order
// of loading, which is the order of use. So small ones share huge pages, and prefetching runs on
// from one into the next.
class WeightArena {
 public:
  explicit WeightArena(const NumaNode* node = nullptr) : node_(node) {}

  Buffer take(size_t bytes);

 private:
  const NumaNode* node_;
  Buffer next_;  // points at the first free byte
  size_t free_ = 0;
};

// Weights in the panels that kernels.h describes. The layout is the same for every instruction set.
// Each part of a stack starts a new panel. With N arenas, panel p of a part lies in arena p % N,
// near the threads that the pool gives it to.
class PackedMatrix final : public Matrix {
 public:
  // Reads and packs a slice at a time, so the canonical form is never resident.
  PackedMatrix(MatrixShape shape, int parts, std::span<WeightArena> arenas, const RowReader& read,
               ThreadPool& pool);

  size_t panel_bytes() const { return panel_bytes_; }
  int panels_per_part() const { return static_cast<int>(ceil_div(part_rows(), kPanel)); }
  std::byte* panel(int part, int index) const {
    if (others_.empty()) return panel(first_, part, index);
    const auto [place, arena] = std::div(index, 1 + count_of(others_));
    return panel(arena == 0 ? first_ : others_[arena - 1], part, place);
  }

  // The weights of one output of the first part, as floats.
  void unpack_row(int row, float* out) const;

 private:
  struct Share {
    Buffer memory = {};
    int panels = 0;  // of each part
  };

  std::byte* panel(const Share& share, int part, int place) const {
    return share.memory.get() + (part * share.panels + place) * panel_bytes_;
  }
  void pack_row(int row, const std::byte* values, const std::byte* scales) const;

  size_t panel_bytes_;
  // A share for each arena. The first is held here, which saves each product a cache miss.
  Share first_;
  std::vector<Share> others_;
};

inline const PackedMatrix& packed(const Matrix& matrix) {
  return static_cast<const PackedMatrix&>(matrix);
}

}  // namespace kapitsa::cpu
