// Random weights of every type, and their values as docs/native-file.md defines them.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "harness.h"

namespace kapitsa::testing {

// Every way of scaling at every width of code. Affine types vary in width, span and type of float
// independently, so each pair of those values occurs here, though not each triple.
std::vector<DType> weight_types();

struct Weight {
  double value;
  double magnitude;  // of the terms that a kernel may compute it from
};

// One weight of a row in the canonical layout.
Weight weight_at(DType type, const std::byte* values, const std::byte* records, int column);

// Values of an unquantised type, of up to `limit`.
std::vector<std::byte> random_floats(Random& random, DType type, int count, float limit);

// Records of scales for which no weight exceeds about `limit`.
std::vector<std::byte> random_records(Random& random, MatrixShape shape, float limit);

// A random matrix in the canonical layout. Rows 0 and 1 hold only the lowest and the highest code.
class Weights {
 public:
  Weights(Random& random, MatrixShape shape);

  const Weight& at(int row, int column) const { return exact_[row * shape_.cols + column]; }

  std::unique_ptr<Matrix> load(Backend& backend, int parts = 1) const {
    return load(backend, 0, shape_.rows, parts);
  }
  std::unique_ptr<Matrix> load(Backend& backend, int first_row, int rows, int parts) const;

 private:
  const std::byte* values_of(int row) const {
    return values_.data() + row * shape_.value_bytes_per_row();
  }
  const std::byte* records_of(int row) const {
    return records_.data() + row * shape_.scale_bytes_per_row();
  }

  MatrixShape shape_;
  std::vector<std::byte> values_;
  std::vector<std::byte> records_;
  std::vector<Weight> exact_;
};

}  // namespace kapitsa::testing
