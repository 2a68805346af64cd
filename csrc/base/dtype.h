// Weight types and their canonical layout: the one in native files, from which backends load.
//
// A matrix is [rows, cols], a row per output. It is a plane of values, row after row, and for the
// quantised types a plane of half scales, one per group of 32 columns. Quantised rows are padded
// with zeros to whole groups.
//
//   q8   weight = scale * code, with a signed byte for each code.
//   q4   weight = scale * (code - 8). Byte j of a group's 16 holds column j in its low four bits
//        and column j + 16 in its high four.
#pragma once

#include <cstdint>
#include <string_view>

#include "base/numbers.h"

namespace kapitsa {

// The numbers are stored in native files.
enum class DType : uint8_t { kBytes = 0, kF32 = 1, kF16 = 2, kBF16 = 3, kQ8 = 4, kQ4 = 5 };

inline constexpr int kDTypeCount = 6;
inline constexpr int kGroup = 32;

std::string_view dtype_name(DType type);
DType dtype_from_name(std::string_view name);

constexpr bool is_quantized(DType type) { return type == DType::kQ8 || type == DType::kQ4; }

constexpr int dtype_bits(DType type) {
  constexpr int kBits[kDTypeCount] = {8, 32, 16, 16, 8, 4};
  return kBits[static_cast<int>(type)];
}

struct MatrixShape {
  DType type = DType::kF32;
  int rows = 0;
  int cols = 0;

  constexpr int64_t groups() const { return ceil_div(cols, kGroup); }
  constexpr int64_t value_bytes_per_row() const {
    return (is_quantized(type) ? groups() * kGroup : cols) * dtype_bits(type) / 8;
  }
  constexpr int64_t scale_bytes_per_row() const { return is_quantized(type) ? groups() * 2 : 0; }
  constexpr int64_t bytes() const { return rows * (value_bytes_per_row() + scale_bytes_per_row()); }
};

}  // namespace kapitsa
