#pragma once

#include <span>
#include <vector>

#include "backend/cpu/packed_matrix.h"

namespace kapitsa::cpu {

// Some rows of an input, times a matrix or one part of a stack, into the same rows of an output.
struct Product {
  Projection projection;
  int part = 0;
  int first_row = 0;
  int rows = 0;
};

// Runs any number of products of one input as one job, which threads divide by panel.
class Products {
 public:
  Products(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  // The row ranges cover the input, and any two are either the same or apart.
  void run(Rows in, std::span<const Product> products);

 private:
  void quantize(Rows in, std::span<const Product> products);
  PanelProduct first_panel(Rows in, const Product& product) const;

  struct Band {
    int first_row;
    int rows;
  };

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<ActivationGroup> activations_;
  std::vector<Band> bands_;      // for each row
  std::vector<int> panel_ends_;  // these two for each product
  std::vector<PanelProduct> first_panels_;
};

}  // namespace kapitsa::cpu
