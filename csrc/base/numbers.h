#pragma once

#include <cstdint>
#include <iterator>

namespace kapitsa {

constexpr int64_t ceil_div(int64_t value, int64_t step) { return (value + step - 1) / step; }
constexpr int64_t round_up(int64_t value, int64_t step) { return ceil_div(value, step) * step; }

// The length of a container whose size is known to fit an int.
template <typename Container>
constexpr int count_of(const Container& container) {
  return static_cast<int>(std::size(container));
}

}  // namespace kapitsa
