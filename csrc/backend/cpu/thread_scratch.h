#pragma once

#include <bit>
#include <cstddef>
#include <memory>

#include "base/pages.h"

namespace kapitsa::cpu {

// Working memory for each thread of a pool. It only grows, and growing loses its contents.
class ThreadScratch {
 public:
  explicit ThreadScratch(int threads) : threads_(threads) {}

  void reserve(size_t floats_per_thread) {
    if (floats_per_thread <= floats_) return;
    const size_t floats = std::bit_ceil(floats_per_thread);
    memory_ = allocate_pages(floats * sizeof(float) * threads_);
    floats_ = floats;
  }

  float* operator[](int thread) const {
    return reinterpret_cast<float*>(memory_.get()) + thread * floats_;
  }

 private:
  int threads_;
  std::shared_ptr<std::byte> memory_;
  size_t floats_ = 0;
};

}  // namespace kapitsa::cpu
