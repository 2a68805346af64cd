#pragma once

#include <vector>

#include "backend/cpu/products.h"

namespace kapitsa::cpu {

// The Backend operation for a mixture of experts. Each use of an expert by a row gets a row of its
// own, and these are sorted by expert, so that an expert's weights are read once for all its users.
class ExpertOps {
 public:
  ExpertOps(const Kernels& kernels, ThreadPool& pool, Products& products)
      : kernels_(kernels), pool_(pool), products_(products) {}

  void run(const Experts& experts, Rows in, Rows scores, Rows out);

 private:
  struct Use {
    int expert;
    float weight;
    int place;  // among the sorted rows
  };

  void route(const Experts& experts, Rows scores);
  void sort_uses(int experts);
  void multiply(Rows in, std::span<const Projection> projections,
                const Activation* activation = nullptr);

  const Kernels& kernels_;
  ThreadPool& pool_;
  Products& products_;
  std::vector<Use> uses_;    // row by row, each row's best expert first
  std::vector<int> starts_;  // each expert's first place, and then the end
  std::vector<Product> jobs_;
  std::vector<float> ranked_, wide_, gate_;
};

}  // namespace kapitsa::cpu
