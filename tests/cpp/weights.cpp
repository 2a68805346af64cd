#include "weights.h"

#include <algorithm>
#include <cstring>

#include "base/half.h"

namespace kapitsa::testing {
namespace {

template <typename T>
T element(const std::byte* array, int index) {
  T value{};
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return value;
}

double float_at(DType type, const std::byte* array, int index) {
  if (type == DType::kF16) return half_to_float(element<uint16_t>(array, index));
  if (type == DType::kBF16) return bfloat_to_float(element<uint16_t>(array, index));
  return element<float>(array, index);
}

void put_float(DType type, float value, std::byte* out) {
  auto bits = std::bit_cast<uint32_t>(value);
  if (type == DType::kBF16) bits >>= 16;
  if (type == DType::kF16) bits = float_to_half(value);
  std::memcpy(out, &bits, dtype_bits(type) / 8);
}

int code_of(int bits, const std::byte* values, int column) {
  if (bits == 8) return element<int8_t>(values, column) + 128;
  const std::byte* group = values + column / 32 * 4 * bits;
  const int j = column % 16;
  const int half = column % 32 / 16;
  const auto two_bits = [&](int start) {
    return element<uint8_t>(group, start + 4 * (j / 8) + j % 4) >> (4 * (j / 4 % 2) + 2 * half) & 3;
  };
  if (bits == 2) return two_bits(0);
  const int low = element<uint8_t>(group, j) >> (4 * half) & 15;
  return bits == 4 ? low : low + 16 * two_bits(16);
}

double level_of(DType type, int code) {
  constexpr double kIq4[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                             1,    13,   25,  38,  53,  69,  89,  113};
  constexpr double kIq2[] = {1, 7, 8, 9, 25, 43, 0, 0};
  constexpr double kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  if (type == DType::kIq4 || type == DType::kIq4Steps) return kIq4[code];
  const int sign = code < 8 ? 1 : -1;
  if (type == DType::kIq2) return sign * kIq2[code % 8] / 8;
  if (type == DType::kMxfp4) return sign * kE2M1[code % 8];
  return sign * (type == DType::kIq3Smallest && code % 8 == 7 ? 15.5 : 2 * (code % 8) + 1);
}

double table_scale(const Format& format, const std::byte* record, int within) {
  if (format.scaling == Scaling::kTableExponent) {
    const int exponent = element<uint8_t>(record, 0);
    return exponent == 0 ? 0 : std::ldexp(1.0, exponent - 127);
  }
  const int step = format.bytes > 0 ? element<int8_t>(record, 2 + within * format.bytes / 256) : 1;
  return float_at(DType::kF16, record, 0) * step;
}

}  // namespace

std::vector<DType> weight_types() {
  std::vector<DType> types;
  for (const char* name :
       {"f32",      "f16",       "bf16",     "q8",        "q4",         "q6",        "k4",
        "k6",       "k6h",       "a4g32f16", "a4g64bf16", "a4g64f16",   "a4g128f32", "a6g32bf16",
        "a6g64f32", "a6g128f16", "a8g32f32", "a8g64f16",  "a8g128bf16", "k4h",       "k4hf",
        "iq4",      "iq4xs",     "iq3s",     "iq3xxs",    "mxfp4",      "iq2",       "q4g64",
        "q6g64",    "q2g64",     "q2g128",   "k2",        "a2g32f32",   "a2g64bf16", "a2g128f16"}) {
    types.push_back(dtype_from_name(name));
  }
  return types;
}

Weight weight_at(DType type, const std::byte* values, const std::byte* records, int column) {
  if (!is_quantized(type)) {
    const double value = float_at(type, values, column);
    return {value, std::abs(value)};
  }
  const Format format = format_of(type);
  const std::byte* record = records + column / format.span * format.record_size;
  const int within = column % format.span;
  const int centre = 1 << (format.bits - 1);
  const int code = code_of(format.bits, values, column);
  if (format.table != nullptr) {
    const double value = table_scale(format, record, within) * level_of(type, code);
    return {value, std::abs(value)};
  }
  double scale = float_at(format.float_type, record, 0);
  if (format.floats == 1) {
    if (format.scaling == Scaling::kTwoLevelHalves)
      scale *= element<int8_t>(record, 2 + within / 16);
    return {scale * (code - centre), std::abs(scale * (code - centre))};
  }
  double bias = float_at(format.float_type, record, 1);
  if (format.scaling == Scaling::kTwoLevel) {
    scale *= element<int8_t>(record, 4 + within / 32);
    bias *= -element<int8_t>(record, 12 + within / 32);
  } else if (format.scaling == Scaling::kHalfFloors) {
    scale *= element<int8_t>(record, 4 + within / 16);
    bias *= -element<int8_t>(record, 20 + within / 16);
  }
  return {scale * code + bias,
          std::abs(scale) * (std::abs(code - centre) + centre) + std::abs(bias)};
}

std::vector<std::byte> random_floats(Random& random, DType type, int count, float limit) {
  const int size = dtype_bits(type) / 8;
  std::vector<std::byte> bytes(count * size);
  for (int i = 0; i < count; ++i) put_float(type, random.between(-limit, limit), &bytes[i * size]);
  return bytes;
}

std::vector<std::byte> random_records(Random& random, MatrixShape shape, float limit) {
  const Format format = format_of(shape.type);
  std::vector<std::byte> records(shape.rows * shape.scale_bytes_per_row());
  for (std::byte& byte : records) byte = static_cast<std::byte>(random.below(256));
  if (format.scaling == Scaling::kTableExponent) {
    const int most = std::ilogb(limit) - 2 + 127;
    for (std::byte& byte : records) {
      byte = static_cast<std::byte>(random.below(16) == 0 ? 0 : most - random.below(4));
    }
    return records;
  }
  if (format.bytes > 0) limit /= 128;
  if (format.table != nullptr) limit /= shape.type <= DType::kIq4Steps ? 16 : 2;
  for (size_t at = 0; at < records.size(); at += format.record_size) {
    for (int index = 0; index < format.floats; ++index) {
      const float most = index == 0 ? std::ldexp(limit, 1 - format.bits) : limit;
      put_float(format.float_type, random.between(-most, most),
                &records[at + index * format.float_size]);
    }
  }
  return records;
}

Weights::Weights(Random& random, MatrixShape shape)
    : shape_(shape),
      values_(shape.rows * shape.value_bytes_per_row()),
      records_(random_records(random, shape, 1)) {
  const int bits = dtype_bits(shape.type);
  if (is_quantized(shape.type)) {
    for (std::byte& code : values_) code = static_cast<std::byte>(random.below(256));
    const int64_t bytes = shape.value_bytes_per_row();
    std::memset(values_.data(), bits == 8 ? 0x80 : 0x00, bytes);
    if (shape.rows > 1) std::memset(&values_[bytes], bits == 8 ? 0x7F : 0xFF, bytes);
  } else {
    values_ = random_floats(random, shape.type, shape.rows * shape.cols, 1);
  }
  for (int row = 0; row < shape.rows; ++row) {
    for (int column = 0; column < shape.cols; ++column) {
      exact_.push_back(weight_at(shape.type, values_of(row), records_of(row), column));
    }
  }
}

std::unique_ptr<Matrix> Weights::load(Backend& backend, int first_row, int rows, int parts) const {
  const auto read = [&](int first, int count, std::byte* values, std::byte* records) {
    first += first_row;
    std::copy(values_of(first), values_of(first + count), values);
    std::copy(records_of(first), records_of(first + count), records);
  };
  return backend.load_matrix({shape_.type, rows, shape_.cols}, parts, read);
}

}  // namespace kapitsa::testing
