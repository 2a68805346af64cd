// The native model file. docs/native-file.md describes it.
#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <span>

#include "base/dtype.h"

namespace kapitsa {

inline constexpr std::array<char, 8> kNativeMagic = {'K', 'A', 'P', 'I', 'T', 'S', 'A', '\0'};
inline constexpr uint64_t kNativeVersion = 2;

// A matrix with a Rotation has a tensor of this name after its own, with the factors.
inline constexpr const char* kRotationSuffix = ".rotation";
// Another may give its block. Otherwise that is the longest that divides its columns, up to 256.
inline constexpr const char* kRotationBlockSuffix = ".rotation.block";
inline constexpr int kStoredRotation = 256;

constexpr int rotation_block(int columns) { return std::gcd(columns, kStoredRotation); }

struct NativeHeader {
  std::array<char, 8> magic;
  uint64_t version;
  int64_t directory_offset;
  int64_t directory_size;  // the directory ends the file
  uint64_t directory_checksum;
};

struct NativeEntry {
  MatrixShape shape;
  int64_t offset = 0;
  uint64_t checksum = 0;

  int64_t values_offset(int row) const { return offset + row * shape.value_bytes_per_row(); }
  int64_t scales_offset(int row) const {
    return values_offset(shape.rows) + row * shape.scale_bytes_per_row();
  }
};

// An entry's checksum is the sum of this over its rows, so it can be taken in slices, in any order.
uint64_t checksum_rows(MatrixShape shape, int first, int count, const std::byte* values,
                       const std::byte* scales);

}  // namespace kapitsa
