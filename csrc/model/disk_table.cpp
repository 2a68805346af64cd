#include "model/disk_table.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/check.h"
#include "base/codes.h"
#include "base/half.h"

namespace kapitsa {
namespace {

float stored_float(DType type, const std::byte* from) {
  float single = 0;
  uint16_t half = 0;
  if (type == DType::kF32) {
    std::memcpy(&single, from, sizeof single);
    return single;
  }
  std::memcpy(&half, from, sizeof half);
  return type == DType::kF16 ? half_to_float(half) : bfloat_to_float(half);
}

// Rows are too short for the types that have two levels of scales.
bool has_one_level(const Format& format) { return format.bytes <= 1; }

float canonical_weight(MatrixShape shape, const std::byte* values, const std::byte* records,
                       int column) {
  const Format format = format_of(shape.type);
  if (!is_quantized(shape.type)) return stored_float(shape.type, values + column * format.bits / 8);
  const std::byte* group = values + column / kGroup * (kGroup * format.bits / 8);
  const int code = code_at(format.bits, column % kGroup,
                           [&](int byte) { return std::to_integer<uint8_t>(group[byte]); });
  const std::byte* record = records + column / format.span * format.record_size;
  const float scale = format.scaling == Scaling::kTableExponent
                          ? std::bit_cast<float>(std::to_integer<uint32_t>(*record) << 23)
                          : stored_float(format.float_type, record);
  if (format.table != nullptr) {
    return scale * format.table->unit * static_cast<float>(format.table->levels[code]);
  }
  if (format.scaling == Scaling::kAffine) {
    return scale * static_cast<float>(code) +
           stored_float(format.float_type, record + format.float_size);
  }
  return scale * static_cast<float>(code - (1 << (format.bits - 1)));
}

}  // namespace

DiskTable::DiskTable(const NativeFile& file, const std::string& name, int columns)
    : file_(file.duplicate()) {
  do {
    const std::string piece = name + std::to_string(pieces_.size());
    const MatrixShape shape = pieces_.emplace_back(file.entry(piece)).shape;
    require(shape.cols == columns, file.path(), ": ", piece, " does not have ", columns,
            " columns");
    require(shape.type != DType::kBytes && has_one_level(format_of(shape.type)), file.path(),
            ": an n-gram table of type ", dtype_name(shape.type), " is not supported");
    starts_.push_back(starts_.back() + shape.rows);
  } while (file.has(name + std::to_string(pieces_.size())));
}

std::pair<const NativeEntry&, int> DiskTable::place_of(int64_t row) const {
  const auto piece = std::ranges::upper_bound(starts_, row) - starts_.begin() - 1;
  return {pieces_[piece], static_cast<int>(row - starts_[piece])};
}

void DiskTable::read(std::span<const int64_t> rows, float* out) const {
  for (const int64_t row : rows) {
    const auto [piece, own] = place_of(row);
    file_.expect(piece.values_offset(own), piece.shape.value_bytes_per_row());
    file_.expect(piece.scales_offset(own), piece.shape.scale_bytes_per_row());
  }
  std::vector<std::byte> values;
  std::vector<std::byte> records;
  for (const int64_t row : rows) {
    const auto [piece, own] = place_of(row);
    values.resize(piece.shape.value_bytes_per_row());
    records.resize(piece.shape.scale_bytes_per_row());
    file_.read(piece.values_offset(own), values);
    file_.read(piece.scales_offset(own), records);
    for (int column = 0; column < piece.shape.cols; ++column) {
      *out++ = canonical_weight(piece.shape, values.data(), records.data(), column);
    }
  }
}

}  // namespace kapitsa
