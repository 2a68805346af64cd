#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// The Backend operations of a delta layer. Threads divide them by value head.
//
// A layer's state is each head's strips and then the convolution's history, oldest first.
class DeltaOps {
 public:
  DeltaOps(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

  static RecurrentBytes bytes(DeltaShape shape);

  void run(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in, Rows out);

 private:
  int plan(const DeltaLayer& layer, const Segment& segment, const DeltaInputs& in, Rows out);
  void add_step(const DeltaLayer& layer, const Segment& segment, DeltaStep step, const float* input,
                int parent);
  void run_heads(const DeltaLayer& layer, const Segment& segment, const DeltaWeights& weights);
  void keep_inputs(const DeltaLayer& layer, const Segment& segment, int committed) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  ThreadScratch scratch_;
  std::vector<DeltaStep> steps_;
};

}  // namespace kapitsa::cpu
