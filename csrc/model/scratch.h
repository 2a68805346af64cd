#pragma once

#include <bit>
#include <cstddef>

#include "backend/backend.h"
#include "model/model.h"

namespace kapitsa {

// Working memory in a backend's buffer. It grows to the largest use and stays, so that rounds
// allocate nothing. Growing loses the contents.
class Scratch {
 public:
  explicit Scratch(Backend& backend) : backend_(&backend) {}

  template <typename T>
  T* items(int count, int width = 1) {
    if (sizeof(T) * count * width > bytes_) {
      const size_t bytes = sizeof(T) * std::bit_ceil(static_cast<size_t>(count)) * width;
      buffer_ = backend_->allocate(bytes);
      bytes_ = bytes;
    }
    return reinterpret_cast<T*>(buffer_.get());
  }

  Rows rows(int count, int width) { return {items<float>(count, width), count, width}; }

  // The product of `count` rows, into this memory. Empty if the model has no such weights.
  Projection holding(const Linear& linear, int count) {
    if (!linear.matrix) return {};
    return {linear.matrix.get(), linear.bias, rows(count, linear.matrix->shape().rows)};
  }

  // Runs that product.
  Rows project(const Linear& linear, Rows in) {
    const Projection projection = holding(linear, in.count);
    backend_->project(in, {&projection, 1});
    return projection.out;
  }

  Rows normed(Rows in, const float* gain, float epsilon) {
    const Rows out = rows(in.count, in.width);
    backend_->rms_norm(in, gain, epsilon, out);
    return out;
  }

  Rows gathered(Rows from, std::span<const int> picked) {
    const Rows out = rows(count_of(picked), from.width);
    backend_->combine(Combine::kCopy, from, picked, out, 0);
    return out;
  }

  Rows embedded(const Matrix& table, std::span<const Token> tokens) {
    const Rows out = rows(count_of(tokens), table.shape().cols);
    backend_->embed(table, tokens, out);
    return out;
  }

 private:
  Backend* backend_;
  Buffer buffer_;
  size_t bytes_ = 0;
};

// out = linear(in), or out += the same.
inline void project(Backend& backend, const Linear& linear, Rows in, Rows out, bool accumulate) {
  const Projection projection = {linear.matrix.get(), linear.bias, out, accumulate};
  backend.project(in, {&projection, 1});
}

}  // namespace kapitsa
