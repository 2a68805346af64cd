// Weight types and their canonical layout: the one in native files, from which backends load.
// docs/native-file.md describes it byte by byte.
//
// There are floats, and one quantised family: codes of 4, 6 or 8 bits in groups of 32 columns, and
// a record of scales for each span of groups. Every foreign format maps onto it without rounding.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/numbers.h"

namespace kapitsa {

// The numbers are stored in native files. The affine types follow kFirstAffine: see format_of.
enum class DType : uint8_t {
  kBytes = 0,
  kF32 = 1,
  kF16 = 2,
  kBF16 = 3,
  kQ8 = 4,
  kQ4 = 5,
  kQ6 = 6,
  kK4 = 7,
  kK6 = 8,
  kK6Halves = 9,
  kFirstAffine = 10,
};

inline constexpr int kDTypeCount = 37;
inline constexpr int kGroup = 32;

// How a weight follows from its unsigned code. `centre` is 2^(bits - 1).
enum class Scaling : uint8_t {
  kNone,
  kSymmetric,       // scale * (code - centre)
  kAffine,          // scale * code + bias
  kTwoLevel,        // scale * step[group] * code - floor * depth[group], over 8 groups
  kTwoLevelHalves,  // scale * step[half group] * (code - centre), over 8 groups
};

// A span's record is `floats` values of `float_type`, and then `bytes` signed bytes.
struct Format {
  const char* name;  // null for the affine types; see dtype_name
  int bits;
  Scaling scaling = Scaling::kNone;
  int span = 1;
  DType float_type = DType::kF16;
  int floats = 0;
  int bytes = 0;
  int float_size = float_type == DType::kF32 ? 4 : 2;
  int record_size = floats * float_size + bytes;
};

// The one table of weight types. Python reads it too.
constexpr Format format_of(DType type) {
  constexpr Format kNamed[] = {
      {"bytes", 8},
      {"f32", 32},
      {"f16", 16},
      {"bf16", 16},
      {"q8", 8, Scaling::kSymmetric, kGroup, DType::kF16, 1},
      {"q4", 4, Scaling::kSymmetric, kGroup, DType::kF16, 1},
      {"q6", 6, Scaling::kSymmetric, kGroup, DType::kF16, 1},
      {"k4", 4, Scaling::kTwoLevel, 8 * kGroup, DType::kF16, 2, 16},
      {"k6", 6, Scaling::kTwoLevel, 8 * kGroup, DType::kF16, 2, 16},
      {"k6h", 6, Scaling::kTwoLevelHalves, 8 * kGroup, DType::kF16, 1, 16},
  };
  if (type < DType::kFirstAffine) return kNamed[static_cast<int>(type)];
  // By bits (4, 6, 8), then by span (32, 64, 128), then by the type of scale and bias.
  const int index = static_cast<int>(type) - static_cast<int>(DType::kFirstAffine);
  return {nullptr,
          4 + index / 9 * 2,
          Scaling::kAffine,
          kGroup << (index / 3 % 3),
          static_cast<DType>(1 + index % 3),
          2};
}

// Affine types are named like "a4g64bf16".
std::string dtype_name(DType type);
DType dtype_from_name(std::string_view name);

constexpr bool is_quantized(DType type) { return type >= DType::kQ8; }
constexpr int dtype_bits(DType type) { return format_of(type).bits; }

// A matrix has a row for each output. It is a plane of values or codes, row after row, and then a
// plane of records. Rows are padded to whole spans.
struct MatrixShape {
  DType type = DType::kF32;
  int rows = 0;
  int cols = 0;

  constexpr int64_t groups() const { return ceil_div(cols, kGroup); }
  constexpr int64_t spans() const { return ceil_div(cols, format_of(type).span); }
  constexpr int64_t value_bytes_per_row() const {
    return spans() * format_of(type).span * dtype_bits(type) / 8;
  }
  constexpr int64_t scale_bytes_per_row() const { return spans() * format_of(type).record_size; }
  constexpr int64_t bytes() const { return rows * (value_bytes_per_row() + scale_bytes_per_row()); }
};

}  // namespace kapitsa
