#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "base/codes.h"
#include "base/half.h"
#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

constexpr size_t kArenaBytes = kGuardedBuffers ? 0 : size_t{256} << 20;
constexpr int64_t kSliceBytes = 128 << 10;  // stays in cache between reading and packing
constexpr size_t kWord = 4;                 // bytes that one output has in a part
constexpr size_t kPartBytes = kLanes * kWord;

size_t bytes_per_panel(MatrixShape shape) {
  shape.rows = kPanel;
  return shape.bytes();
}

// The place of word `index` of one output's canonical group, within the panel's codes for that
// group. 8-bit parts alternate between the two halves of the group.
constexpr size_t word_offset(int bits, int output, size_t index) {
  const size_t part = bits == 8 ? index % 4 * 2 + index / 4 : index;
  return (output / kLanes * bits + part) * kPartBytes + output % kLanes * kWord;
}

// The place of one output's field, given the field's offset and size in a canonical record.
constexpr size_t field_offset(int offset, int size, int output) {
  return offset * kPanel + output * size;
}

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

void scatter_record(const Format& format, const std::byte* record, int output, std::byte* to) {
  int at = 0;
  for (; at < format.floats * format.float_size; at += format.float_size) {
    std::byte* field = to + field_offset(at, format.float_size, output);
    std::memcpy(field, record + at, 2);
    if (format.float_size == 4) std::memcpy(field + 2, record + at + 2, 2);
  }
  for (; at < format.record_size; ++at) to[field_offset(at, 1, output)] = record[at];
}

template <int Bits>
void scatter_spans(MatrixShape shape, const std::byte* codes, const std::byte* records, int output,
                   std::byte* to) {
  const Format format = format_of(shape.type);
  for (int64_t left = shape.spans(); left > 0; --left, records += format.record_size) {
    scatter_record(format, records, output, to);
    to += format.record_size * kPanel;
    for (int column = 0; column < format.span; column += kGroup, to += kPanel * Bits * kWord) {
      for (size_t word = 0; word < Bits; ++word, codes += kWord) {
        std::memcpy(to + word_offset(Bits, output, word), codes, kWord);
      }
    }
  }
}

float float_at(DType type, const std::byte* from) {
  if (type == DType::kF32) return read_as<float>(from);
  return (type == DType::kF16 ? half_to_float : bfloat_to_float)(read_as<uint16_t>(from));
}

// `column` counts from the start of the span, and `span` points at the panel's records for it.
float weight_at(const Format& format, const std::byte* span, int output, int column) {
  const auto wide = [&](int index) {
    return float_at(format.float_type,
                    span + field_offset(index * format.float_size, format.float_size, output));
  };
  const auto narrow = [&](int index) -> float {
    return read_as<int8_t>(span +
                           field_offset(format.floats * format.float_size + index, 1, output));
  };
  const int group = column / kGroup;
  const std::byte* codes = span + kPanel * (format.record_size + group * format.bits * kWord);
  const int index = code_at(format.bits, column % kGroup, [&](int byte) {
    return read_as<uint8_t>(codes + word_offset(format.bits, output, byte / kWord) + byte % kWord);
  });
  const auto code = static_cast<float>(index);
  const float centred = format.table != nullptr
                            ? format.table->unit * static_cast<float>(format.table->levels[index])
                            : code - static_cast<float>(1 << (format.bits - 1));
  const int half = column / (kGroup / 2);
  switch (format.scaling) {
    case Scaling::kAffine:
      return wide(0) * code + wide(1);
    case Scaling::kTwoLevel:
      return wide(0) * narrow(group) * code - wide(1) * narrow(8 + group);
    case Scaling::kTwoLevelHalves:
    case Scaling::kTableHalves:
      return wide(0) * narrow(half) * centred;
    case Scaling::kHalfFloors:
      return wide(0) * narrow(half) * code - wide(1) * narrow(16 + half);
    case Scaling::kTableSteps:
      return wide(0) * narrow(group) * centred;
    case Scaling::kTableExponent:
      return std::bit_cast<float>(std::to_integer<uint32_t>(span[output]) << 23) * centred;
    default:
      return wide(0) * centred;
  }
}

}  // namespace

Buffer WeightArena::take(size_t bytes) {
  if (bytes > free_) {
    const size_t size = std::max(bytes, kArenaBytes);
    next_ = allocate_pages(size);
    free_ = size;
    if (node_ != nullptr) place_pages_on(*node_, {next_.get(), size});
  }
  free_ -= bytes;
  return std::exchange(next_, Buffer(next_, next_.get() + bytes));
}

PackedMatrix::PackedMatrix(MatrixShape shape, int parts, std::span<WeightArena> arenas,
                           const RowReader& read, ThreadPool& pool)
    : Matrix(shape, parts), panel_bytes_(bytes_per_panel(shape)) {
  for (int at = 0; at < count_of(arenas); ++at) {
    const int panels = (panels_per_part() - at + count_of(arenas) - 1) / count_of(arenas);
    Share& share = at == 0 ? first_ : others_.emplace_back();
    share = {arenas[at].take(panel_bytes_ * panels * parts), panels};
  }
  const int64_t value_bytes = shape.value_bytes_per_row();
  const int64_t scale_bytes = shape.scale_bytes_per_row();
  const int slice_rows = static_cast<int>(round_up(ceil_div(kSliceBytes, value_bytes), kPanel));
  std::vector<std::vector<std::byte>> slices(pool.threads());

  pool.run_throwing(static_cast<int>(ceil_div(shape.rows, slice_rows)), [&](int index, int thread) {
    const int first = index * slice_rows;
    const int count = std::min(slice_rows, shape.rows - first);
    slices[thread].resize(count * (value_bytes + scale_bytes));
    std::byte* values = slices[thread].data();
    std::byte* scales = values + count * value_bytes;
    read(first, count, values, scales);
    for (int row = 0; row < count; ++row) {
      pack_row(first + row, values + row * value_bytes, scales + row * scale_bytes);
    }
  });
}

void PackedMatrix::pack_row(int row, const std::byte* values, const std::byte* scales) const {
  std::byte* to = panel(row / part_rows(), row % part_rows() / kPanel);
  const int output = row % part_rows() % kPanel;
  switch (dtype_bits(shape().type)) {
    case 2:
      return scatter_spans<2>(shape(), values, scales, output, to);
    case 4:
      return scatter_spans<4>(shape(), values, scales, output, to);
    case 6:
      return scatter_spans<6>(shape(), values, scales, output, to);
    case 8:
      return scatter_spans<8>(shape(), values, scales, output, to);
    case 16:
      return scatter_columns<2>(values, shape().cols, to + 2 * output);
    default:
      return scatter_columns<4>(values, shape().cols, to + 4 * output);
  }
}

void PackedMatrix::unpack_row(int row, float* out) const {
  const DType type = shape().type;
  const Format format = format_of(type);
  const int output = row % kPanel;
  const std::byte* span = panel(0, row / kPanel);
  const int span_bytes = kPanel * (format.record_size + format.span * format.bits / 8);
  for (int first = 0; first < shape().cols; first += format.span, span += span_bytes) {
    for (int column = 0; column < std::min(format.span, shape().cols - first); ++column) {
      out[first + column] = is_quantized(type) ? weight_at(format, span, output, column)
                                               : float_at(type, span + output * format.bits / 8);
    }
  }
}

}  // namespace kapitsa::cpu
