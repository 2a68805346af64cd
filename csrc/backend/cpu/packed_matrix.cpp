#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

#include "base/half.h"

namespace kapitsa::cpu {
namespace {

constexpr int64_t kSliceBytes = 128 << 10;  // stays in cache between reading and packing
constexpr size_t kWord = 4;                 // bytes that one output has in a part
constexpr size_t kPartBytes = kLanes * kWord;

size_t bytes_per_panel(MatrixShape shape) {
  shape.rows = kPanel;
  return shape.bytes();
}

// Where one output's share of each group lies within its panel.
struct GroupLayout {
  GroupLayout(DType type, int output)
      : words(dtype_bits(type)),
        stride(kScaleBytes + kPanel * words * kWord),
        scale(output * sizeof(uint16_t)),
        first_word(kScaleBytes + output / kLanes * words * kPartBytes + output % kLanes * kWord) {}

  // The place of word `index` of the canonical group. q8 parts alternate between its two halves.
  size_t word(size_t index) const {
    return first_word + (words == kParts ? index % 4 * 2 + index / 4 : index) * kPartBytes;
  }

  size_t words;
  size_t stride;
  size_t scale;
  size_t first_word;
};

template <typename T>
T read_as(const std::byte* from) {
  T value{};
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <size_t Size>
void scatter_columns(const std::byte* from, int columns, std::byte* to) {
  for (int column = 0; column < columns; ++column, from += Size, to += Size * kPanel) {
    std::memcpy(to, from, Size);
  }
}

template <DType Type>
void scatter_groups(const std::byte* values, const std::byte* scales, int64_t groups, int output,
                    std::byte* to) {
  const GroupLayout layout(Type, output);
  for (int64_t group = 0; group < groups; ++group, to += layout.stride) {
    std::memcpy(to + layout.scale, scales + group * sizeof(uint16_t), sizeof(uint16_t));
    for (size_t word = 0; word < layout.words; ++word, values += kWord) {
      std::memcpy(to + layout.word(word), values, kWord);
    }
  }
}

}  // namespace

size_t PackedMatrix::bytes_needed(MatrixShape shape) {
  return ceil_div(shape.rows, kPanel) * bytes_per_panel(shape);
}

PackedMatrix::PackedMatrix(MatrixShape shape, Buffer memory, const RowReader& read,
                           ThreadPool& pool)
    : Matrix(shape), memory_(std::move(memory)), panel_bytes_(bytes_per_panel(shape)) {
  const int64_t value_bytes = shape.value_bytes_per_row();
  const int64_t scale_bytes = shape.scale_bytes_per_row();
  const int slice_rows = static_cast<int>(round_up(ceil_div(kSliceBytes, value_bytes), kPanel));
  std::vector<std::vector<std::byte>> slices(pool.threads());
  std::vector<std::exception_ptr> errors(pool.threads());

  pool.run(static_cast<int>(ceil_div(shape.rows, slice_rows)), [&](int index, int thread) {
    try {
      const int first = index * slice_rows;
      const int count = std::min(slice_rows, shape.rows - first);
      slices[thread].resize(count * (value_bytes + scale_bytes));
      std::byte* values = slices[thread].data();
      std::byte* scales = values + count * value_bytes;
      read(first, count, values, scales);
      for (int row = 0; row < count; ++row) {
        pack_row(first + row, values + row * value_bytes, scales + row * scale_bytes);
      }
    } catch (...) {
      errors[thread] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

void PackedMatrix::pack_row(int row, const std::byte* values, const std::byte* scales) {
  std::byte* to = memory_.get() + row / kPanel * panel_bytes_;
  const int output = row % kPanel;
  if (shape().type == DType::kQ4) {
    scatter_groups<DType::kQ4>(values, scales, shape().groups(), output, to);
  } else if (shape().type == DType::kQ8) {
    scatter_groups<DType::kQ8>(values, scales, shape().groups(), output, to);
  } else if (shape().type == DType::kF32) {
    scatter_columns<sizeof(float)>(values, shape().cols, to + output * sizeof(float));
  } else {
    scatter_columns<sizeof(uint16_t)>(values, shape().cols, to + output * sizeof(uint16_t));
  }
}

void PackedMatrix::unpack_row(int row, float* out) const {
  const DType type = shape().type;
  const std::byte* from = panel(row / kPanel);
  const int output = row % kPanel;
  if (!is_quantized(type)) {
    for (int column = 0; column < shape().cols; ++column) {
      const std::byte* at = from + (int64_t{column} * kPanel + output) * dtype_bits(type) / 8;
      if (type == DType::kF32) {
        out[column] = read_as<float>(at);
      } else {
        out[column] =
            (type == DType::kF16 ? half_to_float : bfloat_to_float)(read_as<uint16_t>(at));
      }
    }
    return;
  }
  const GroupLayout layout(type, output);
  for (int column = 0; column < shape().cols; ++column) {
    const std::byte* group = from + column / kGroup * layout.stride;
    const size_t byte = column % (layout.words * kWord);
    const std::byte* at = group + layout.word(byte / kWord) + byte % kWord;
    const int code = type == DType::kQ8
                         ? read_as<int8_t>(at)
                         : (read_as<uint8_t>(at) >> (column % kGroup / 16 * 4) & 15) - 8;
    out[column] = half_to_float(read_as<uint16_t>(group + layout.scale)) * static_cast<float>(code);
  }
}

}  // namespace kapitsa::cpu
