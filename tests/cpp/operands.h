// For testing backend operations against plain arithmetic in doubles.
//
// Tolerances count roundings: n of them in a row move a sum by at most n * kRounding times the sum
// of its terms' magnitudes.
#pragma once

#include <algorithm>
#include <numeric>

#include "backend/backend.h"
#include "harness.h"

namespace kapitsa::testing {

inline constexpr double kRounding = 0x1p-24;
inline constexpr double kHalfRounding = 0x1p-11;
inline constexpr double kExpRoundings = 4;  // the kernels' exp is good to 2 ulp
inline constexpr float kEpsilon = 1e-5F;
inline constexpr int kWidths[] = {1, 7, 15, 16, 17, 33, 100, 2051};

using Vector = std::vector<double>;

// Runs `body` on the CPU with each instruction set, and on Metal if there is one, be it Apple's or
// the emulation. Names the backend that fails.
void for_each_backend(const std::function<void(Backend& backend)>& body);

// The backend that `body` has been given.
Backend& backend_under_test();

inline bool is_cpu(const Backend& backend) { return backend.name().starts_with("cpu"); }

// Values in the memory of the backend under test.
template <typename T>
class Operand {
 public:
  explicit Operand(const std::vector<T>& values)
      : memory_(backend_under_test().allocate(values.size() * sizeof(T))), size_(values.size()) {
    std::ranges::copy(values, data());
  }
  explicit Operand(int count) : Operand(std::vector<T>(count)) {}
  Operand(const Operand& other) : Operand(std::vector<T>(other.data(), other.end())) {}
  Operand(Operand&&) noexcept = default;

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  T* end() const { return data() + size_; }
  T& operator[](int index) const { return data()[index]; }

 private:
  Buffer memory_;
  size_t size_;
};

// Rows followed by a guard, which shows a write past their end.
class Table {
 public:
  Table(const std::vector<float>& values, int width)
      : values_(guarded(values)), count_(count_of(values) / width), width_(width) {}

  Rows rows() { return rows(0, count_); }
  Rows rows(int first, int count) { return {&values_[first * width_], count, width_}; }
  double at(int row, int column) const { return values_[row * width_ + column]; }
  Vector part(int row, int column, int count) const {
    const float* first = &values_[row * width_ + column];
    return {first, first + count};
  }
  bool intact() const {
    return std::count(values_.end() - kGuards, values_.end(), kGuard) == kGuards;
  }

 private:
  static constexpr int kGuards = 32;
  static constexpr float kGuard = 12345;

  static std::vector<float> guarded(std::vector<float> values) {
    values.resize(values.size() + kGuards, kGuard);
    return values;
  }

  Operand<float> values_;
  int count_;
  int width_;
};

inline Table random_table(Random& random, int count, int width, float limit = 1) {
  return {random.floats(count * width, limit), width};
}

inline double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

// The indices from the greatest value to the least. A tie goes to the lower index.
inline std::vector<int> best_first(const Vector& values) {
  std::vector<int> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](int index) { return std::pair(-values[index], index); });
  return order;
}

inline Vector normed(Vector x, const float* gain) {
  const double scale = 1 / std::sqrt(dot(x, x) / count_of(x) + kEpsilon);
  for (int i = 0; i < count_of(x); ++i) x[i] *= scale * gain[i];
  return x;
}

}  // namespace kapitsa::testing
