// Random inputs in a backend's memory, for trying its operations. Equal calls give equal inputs on
// every backend. All that it hands out lasts as long as it does.
#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace kapitsa::metal {

class Probe {
 public:
  explicit Probe(Backend& backend) : backend_(backend) {}

  Backend& backend() const { return backend_; }

  template <typename T>
  T* zeros(size_t count) {
    return reinterpret_cast<T*>(buffers_.emplace_back(backend_.allocate(count * sizeof(T))).get());
  }
  Rows zeros(int count, int width) { return {zeros<float>(count * width), count, width}; }
  Rows rows(int count, int width, float low = -1, float high = 1);

  // Of the chosen rows, which no recorded operation may be about to write.
  Rows copy_of(Rows from, std::span<const int> chosen);

  // From -1 to 1, and unchanged by the CPU's rounding to 8 bits.
  Rows rounded_rows(int count, int width);
  // Cosines and sines of random angles.
  Rows turns(int count, int pairs);
  // No weight's magnitude is much above 1.
  const Matrix* weights(MatrixShape shape, int parts = 1);
  const Matrix* rotating_weights(MatrixShape shape, int block);
  std::vector<std::byte> weight_bytes(MatrixShape shape);
  // Filled with NaNs: a block from the pool may hold anything.
  std::vector<std::byte*> blocks(KvShape shape, int slots);
  Recurrent recurrent(RecurrentBytes bytes);
  DeltaWeights delta_weights(DeltaShape shape);
  DeltaInputs delta_inputs(DeltaShape shape, int count);

 private:
  int below(int limit);
  float between(float low, float high);
  std::byte* put_float(DType type, float limit, std::byte* out);

  Backend& backend_;
  uint64_t drawn_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<std::unique_ptr<Matrix>> matrices_;
};

inline std::span<float> values_of(Rows rows) {
  return {rows.data, static_cast<size_t>(rows.count) * rows.width};
}

}  // namespace kapitsa::metal
