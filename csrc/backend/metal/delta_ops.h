// Plans the steps that metal/delta.metal takes.
#pragma once

#include <array>
#include <vector>

#include "backend/metal/stream.h"

namespace kapitsa::metal {

class DeltaOps {
 public:
  explicit DeltaOps(Stream& stream) : stream_(stream) {}

  static std::array<const char*, 3> kernels_for(DeltaShape shape);
  static RecurrentBytes bytes(DeltaShape shape);

  void run(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in, Rows out);

 private:
  void plan(const DeltaLayer& layer, const Segment& segment, int input_row);
  void plan_tree(const Segment& segment, int input_row, int last_step);
  int add_step(int row, bool stashed, int parent);

  Stream& stream_;
  std::vector<shader::DeltaStep> steps_;
  std::vector<shader::DeltaSegment> segments_;
};

}  // namespace kapitsa::metal
