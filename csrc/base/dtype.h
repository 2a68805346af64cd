// Weight types and their canonical layout: the one in native files, from which backends load.
// docs/native-file.md describes it.
//
// There are floats, and one quantised family: codes of 2, 4, 6 or 8 bits in groups of 32 columns,
// and a record of scales for each span of groups. A code stands for its distance from the centre,
// or for one of a table's 16 levels. Every foreign format maps onto it without rounding.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "base/numbers.h"

namespace kapitsa {

// The numbers are stored in native files. For those of the affine types, see format_of.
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
  kK4Halves = 37,
  kK4HalfFloors = 38,
  kIq4 = 39,
  kIq4Steps = 40,
  kIq3Small = 41,
  kIq3Smallest = 42,
  kMxfp4 = 43,
  kQ4G64 = 44,
  kQ6G64 = 45,
  kIq2 = 46,
  kQ2G64 = 47,
  kQ2G128 = 48,
  kK2 = 49,
  kFirstTwoBitAffine = 50,
};

inline constexpr int kDTypeCount = 59;
inline constexpr int kGroup = 32;

// How a weight follows from its unsigned code. `centre` is 2^(bits - 1), and `level` is the code's
// value in the type's table.
enum class Scaling : uint8_t {
  kNone,
  kSymmetric,       // scale * (code - centre)
  kAffine,          // scale * code + bias
  kTwoLevel,        // scale * step[group] * code - floor * depth[group], over 8 groups
  kTwoLevelHalves,  // scale * step[half group] * (code - centre), over 8 groups
  kHalfFloors,      // as kTwoLevel, with a step and a depth for each half group
  kTable,           // scale * level
  kTableSteps,      // scale * step[group] * level, over 8 groups
  kTableExponent,   // 2^(byte - 127) * level, with the byte unsigned; 0 for a byte of 0
  kTableHalves,     // scale * step[half group] * level, over 8 groups
};

// A 4-bit code's value is `unit`, which is a power of two, times its level.
struct LevelTable {
  int8_t levels[16];
  float unit;
};

inline constexpr LevelTable kIq4Levels = {
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}, 1};
// In these four, the top bit of a code is its sign.
inline constexpr LevelTable kIq3SmallLevels = {
    {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15}, 1};
inline constexpr LevelTable kIq3SmallestLevels = {
    {2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31}, 0.5F};
// The magnitudes of GGUF's IQ1 types and of its IQ2 types.
inline constexpr LevelTable kIq2Levels = {
    {1, 7, 8, 9, 25, 43, 0, 0, -1, -7, -8, -9, -25, -43, 0, 0}, 0.125F};
inline constexpr LevelTable kE2M1Levels = {
    {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, 0.5F};

// A span's record is `floats` values of `float_type`, and then `bytes` bytes.
struct Format {
  const char* name;  // null for the affine types; see dtype_name
  int bits;
  Scaling scaling = Scaling::kNone;
  int span = 1;
  DType float_type = DType::kF16;
  int floats = 0;
  int bytes = 0;
  const LevelTable* table = nullptr;
  int float_size = float_type == DType::kF32 ? 4 : 2;
  int record_size = floats * float_size + bytes;
};

// The one table of weight types. Python reads it too.
inline constexpr Format kNamedFormats[] = {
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
inline constexpr Format kFormatsAfterAffine[] = {
    {"k4h", 4, Scaling::kTwoLevelHalves, 8 * kGroup, DType::kF16, 1, 16},
    {"k4hf", 4, Scaling::kHalfFloors, 8 * kGroup, DType::kF16, 2, 32},
    {"iq4", 4, Scaling::kTable, kGroup, DType::kF16, 1, 0, &kIq4Levels},
    {"iq4xs", 4, Scaling::kTableSteps, 8 * kGroup, DType::kF16, 1, 8, &kIq4Levels},
    {"iq3s", 4, Scaling::kTableSteps, 8 * kGroup, DType::kF16, 1, 8, &kIq3SmallLevels},
    {"iq3xxs", 4, Scaling::kTableSteps, 8 * kGroup, DType::kF16, 1, 8, &kIq3SmallestLevels},
    {"mxfp4", 4, Scaling::kTableExponent, kGroup, DType::kF16, 0, 1, &kE2M1Levels},
    {"q4g64", 4, Scaling::kSymmetric, 2 * kGroup, DType::kF16, 1},
    {"q6g64", 6, Scaling::kSymmetric, 2 * kGroup, DType::kF16, 1},
    {"iq2", 4, Scaling::kTableHalves, 8 * kGroup, DType::kF16, 1, 16, &kIq2Levels},
    {"q2g64", 2, Scaling::kSymmetric, 2 * kGroup, DType::kF16, 1},
    {"q2g128", 2, Scaling::kSymmetric, 4 * kGroup, DType::kF16, 1},
    {"k2", 2, Scaling::kHalfFloors, 8 * kGroup, DType::kF16, 2, 32},
};

constexpr Format format_of(DType type) {
  if (type < DType::kFirstAffine) return kNamedFormats[static_cast<int>(type)];
  const bool two_bits = type >= DType::kFirstTwoBitAffine;
  if (type >= DType::kK4Halves && !two_bits) {
    return kFormatsAfterAffine[static_cast<int>(type) - static_cast<int>(DType::kK4Halves)];
  }
  // By bits (4, 6, 8, or else 2), then by span (32, 64, 128), then by the type of scale and bias.
  const DType first = two_bits ? DType::kFirstTwoBitAffine : DType::kFirstAffine;
  const int index = static_cast<int>(type) - static_cast<int>(first);
  return {nullptr,
          two_bits ? 2 : 4 + index / 9 * 2,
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

// How many values of an input make one whole-number sum, where it is rounded to 8 bits.
constexpr int input_span(DType type) {
  const Format format = format_of(type);
  return format.scaling == Scaling::kSymmetric && format.span > kGroup ? 2 * kGroup : kGroup;
}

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
