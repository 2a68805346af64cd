// How checkpoints write a row of weights, for a table that is read as it was published.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace kapitsa {

// A row is in one plane. MLX has its scales in a second, and any biases in a third.
inline constexpr int kMostPlanes = 3;
using RowBytes = std::array<std::span<const std::byte>, kMostPlanes>;

struct RowCoding {
  std::string_view name;
  // Whether a row of so many weights may have these bytes in each plane.
  bool (*fits)(int64_t columns, const std::array<int64_t, kMostPlanes>& bytes);
  void (*decode)(const RowBytes& row, std::span<float> out);
};

const RowCoding* find_row_coding(std::string_view name);  // null if there is none

}  // namespace kapitsa
