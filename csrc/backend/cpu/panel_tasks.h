#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"

namespace kapitsa::cpu {

// How the panels of some products are cut into tasks. A task is a whole panel, unless that leaves
// too few to keep the threads evenly busy and there are many rows: then it is a block of the rows.
// A thread's tasks go through a panel's blocks before the next panel, so weights are still read
// about once, and panel p starts out on the node that holds it.
class PanelTasks {
 public:
  struct Task {
    int panel;  // of all that were added
    int block;
  };

  explicit PanelTasks(const ThreadPool& pool)
      : threads_(pool.active()), nodes_(pool.node_count()) {}

  // Each of these panels reads `panel_bytes` for so many rows.
  void add(int panels, int64_t panel_bytes, int rows) {
    panels_ += panels;
    bytes_ += panels * panel_bytes;
    work_ += panels * panel_bytes * (kBandRows + rows) / kBandRows;
    most_rows_ = std::max(most_rows_, rows);
    const int64_t wanted =
        threads_ > 1 ? ceil_div(kTasksPerThread * threads_, std::max(panels_, 1)) : 1;
    blocks_ = static_cast<int>(std::clamp<int64_t>(most_rows_ / kFewestRows, 1, wanted));
  }

  int panels() const { return panels_; }
  Job job(int input_width) const {
    const int64_t band = std::min(most_rows_, kBandRows) * ceil_div(input_width, kGroup);
    return {panels_ * blocks_, work_, bytes_, band * int64_t{sizeof(ActivationGroup)}};
  }

  Task operator[](int index) const {
    if (blocks_ == 1) return {index, 0};
    const int first = index / (nodes_ * blocks_) * nodes_;  // of a panel for each node
    const int width = std::min(nodes_, panels_ - first);
    index -= first * blocks_;
    return {first + index % width, index / width};
  }

  // Narrows a product to a block's rows, which are whole bands. False if it has none of them.
  bool keep_rows(int block, PanelProduct& product) const {
    if (blocks_ == 1) return true;
    const auto bands = static_cast<int>(ceil_div(product.in.count, kBandRows));
    const int first = bands * block / blocks_ * kBandRows;
    const int end = std::min(product.in.count, bands * (block + 1) / blocks_ * kBandRows);
    product.in = slice(product.in, first, end - first);
    product.out += ptrdiff_t{first} * product.out_stride;
    if (product.quantized != nullptr) {
      product.quantized += first * round_up(product.in.width, product.input_span) / kGroup;
    }
    return end > first;
  }

 private:
  static constexpr int kTasksPerThread = 16;  // so that the last one leaves the others idle briefly
  static constexpr int kFewestRows = 2 * kBandRows;

  int threads_;
  int nodes_;
  int panels_ = 0;
  int most_rows_ = 0;
  int blocks_ = 1;
  int64_t bytes_ = 0;
  int64_t work_ = 0;
};

}  // namespace kapitsa::cpu
