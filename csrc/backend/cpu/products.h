#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "backend/cpu/packed_matrix.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// Some rows of an input, times a matrix or one part of a stack, into the same rows of an output.
struct Product {
  Projection projection;
  int part = 0;
  int first_row = 0;
  int rows = 0;
};

// Sees each input before it is multiplied, and may give its products other matrices.
using InputHook = std::function<void(Rows in, std::span<Product> products)>;

// What shares a hand-over with the products.
struct Fused {
  Norm norm = {};
  // With one, the first half of the products are gates, and the second half their ups. Only the
  // gates' rows are written.
  const Activation* activation = nullptr;
  const Stage* producer = nullptr;  // of the input
};

// Runs any number of products of one input as one job, which threads divide by panel.
class Products {
 public:
  Products(const Kernels& kernels, ThreadPool& pool, InputHook hook)
      : kernels_(kernels), pool_(pool), hook_(std::move(hook)), ups_(pool.threads()) {}

  // The row ranges cover the input, and any two are either the same or apart.
  void run(Rows in, std::span<Product> products, Fused fused = {});

 private:
  // The input as some of the matrices need it.
  struct Quantized {
    const Matrix* matrix = nullptr;  // the first of them
    std::vector<ActivationGroup> groups;
  };

  struct Band {
    int first_row;
    int rows;
  };

  void find_bands(Rows in, std::span<const Product> products);
  const ActivationGroup* quantized(Rows in, const Product& product);
  PanelProduct first_panel(Rows in, const Product& product);
  void prepare_row(Rows in, const Norm& norm, int row);
  void multiply(const PanelProduct& job) const;

  const Kernels& kernels_;
  ThreadPool& pool_;
  InputHook hook_;
  ThreadScratch ups_;
  std::vector<Quantized> inputs_;
  int inputs_used_ = 0;
  std::vector<Band> bands_;      // for each row
  std::vector<int> panel_ends_;  // these two for each product
  std::vector<PanelProduct> first_panels_;
};

}  // namespace kapitsa::cpu
