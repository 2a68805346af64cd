// The operations that a device must supply. There is no graph: a caller issues operations in order
// and calls finish() before it reads a result. A backend may run each at once or record them.
//
// Every operation keeps the exactness contract: an output row is a function of its own input row
// and, in attention, of the keys and values on its path. The number of rows, their order and the
// number of threads never change a bit of it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/views.h"
#include "base/dtype.h"
#include "kflash/tree.h"

namespace kapitsa {

// Zeroed memory that both the host and the device can address. Activations, gains, biases and KV
// blocks all lie in buffers.
using Buffer = std::shared_ptr<std::byte>;

// Weights, in whatever layout suits the kind of backend that loaded them. Immutable, and usable by
// any backend of that kind.
class Matrix {
 public:
  explicit Matrix(MatrixShape shape) : shape_(shape) {}
  virtual ~Matrix() = default;
  const MatrixShape& shape() const { return shape_; }

 private:
  MatrixShape shape_;
};

// Fills in the two canonical planes (base/dtype.h) for a range of rows. A backend asks for each
// row once, from any thread.
using RowReader = std::function<void(int first, int count, std::byte* values, std::byte* scales)>;

// out = matrix * in + bias, or out += the same.
struct Projection {
  const Matrix* matrix = nullptr;
  const float* bias = nullptr;
  Rows out = {};
  bool accumulate = false;
};

// The rows of one sequence in a pass. Row r keeps its keys and values in slot history + r.
struct Segment {
  std::span<std::byte* const> blocks;  // the sequence's KV blocks, enough for every row
  int history = 0;
  const KfTree* tree = nullptr;  // none for a chain, which may have any length
  int first = 0;                 // earlier rows of the tree were stored by an earlier pass
  int count = 0;

  int position(int row) const { return history + (tree != nullptr ? tree->depth[row] : row); }
};

// The layer of the cache that an operation works on. Its input rows are those of the segments, one
// segment after another.
struct KvLayer {
  KvShape shape;
  int layer = 0;
  std::span<const Segment> segments;
};

// The tree sizes that a backend runs well; see KfBudget::set_rows and set_wide.
struct RowCounts {
  std::vector<int> counts;
  int wide = 0;
};

// Holds threads and scratch memory, so it serves one caller at a time.
class Backend {
 public:
  virtual ~Backend() = default;

  // Names all that speed depends on, such as "cpu-avx2-8t". Learned budgets are filed under it.
  virtual std::string name() const = 0;
  virtual RowCounts row_counts() const = 0;

  virtual Buffer allocate(size_t bytes) = 0;
  virtual std::unique_ptr<Matrix> load_matrix(MatrixShape shape, const RowReader& read) = 0;
  virtual size_t kv_block_bytes(KvShape shape) const = 0;

  virtual void embed(const Matrix& table, std::span<const Token> tokens, Rows out) = 0;
  virtual void rms_norm(Rows in, const float* gain, float epsilon, Rows out) = 0;

  // Several products of one input. Against quantised weights, the input is rounded to 8 bits in
  // groups of 32 values within a row. Each output is summed in column order.
  virtual void project(Rows in, std::span<const Projection> projections) = 0;

  // gate = silu(gate) * up
  virtual void swiglu(Rows gate, Rows up) = 0;

  // Norms and turns the keys, and stores keys and values as halves.
  virtual void store_kv(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) = 0;

  // Norms and turns the queries. Each row then attends to its history, its ancestors and itself,
  // all read from the cache and summed in the order of their logical positions.
  virtual void attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out) = 0;

  virtual void compact_kv(KvShape shape, std::span<std::byte* const> blocks,
                          const CompactionPlan& plan) = 0;

  virtual void top_choices(Rows logits, TopChoices* out) = 0;

  // Waits until every operation so far has taken effect.
  virtual void finish() = 0;
};

}  // namespace kapitsa
