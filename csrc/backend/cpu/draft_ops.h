#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// The Backend operations that only trained drafters use. Each is small beside their products.
class DraftOps {
 public:
  DraftOps(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

  void convolve_rows(const RowConvolution& convolution, Rows in, Rows out);
  void attend_densely(Rows in, int heads, const float* bias, Rows out);
  static void describe_ranks(const Ranking& ranking, const float* gain, const float* bias,
                             Rows out);

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  ThreadScratch scratch_;
};

}  // namespace kapitsa::cpu
