#include "backend/metal/probe.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/half.h"
#include "base/mix.h"

namespace kapitsa::metal {

int Probe::below(int limit) { return static_cast<int>(mix(0, drawn_++) % limit); }

float Probe::between(float low, float high) {
  return low + (high - low) * static_cast<float>(below(1 << 24)) * 0x1p-24F;
}

Rows Probe::rows(int count, int width, float low, float high) {
  const Rows rows = zeros(count, width);
  for (float& value : values_of(rows)) value = between(low, high);
  return rows;
}

Rows Probe::copy_of(Rows from, std::span<const int> chosen) {
  const Rows copy = zeros(count_of(chosen), from.width);
  for (int at = 0; at < copy.count; ++at) {
    std::copy_n(row_of(from, chosen[at]), from.width, row_of(copy, at));
  }
  return copy;
}

// Each group of 32 starts with the largest code, which fixes its scale.
Rows Probe::rounded_rows(int count, int width) {
  const Rows rows = zeros(count, width);
  for (int at = 0; at < count * width; ++at) {
    const int code = at % width % kGroup == 0 ? 127 - 254 * below(2) : below(255) - 127;
    rows.data[at] = static_cast<float>(code) / 128;
  }
  return rows;
}

Rows Probe::turns(int count, int pairs) {
  const Rows rows = zeros(count, 2 * pairs);
  for (int row = 0; row < count; ++row) {
    for (int pair = 0; pair < pairs; ++pair) {
      const float angle = between(-3, 3);
      row_of(rows, row)[pair] = std::cos(angle);
      row_of(rows, row)[pairs + pair] = std::sin(angle);
    }
  }
  return rows;
}

std::byte* Probe::put_float(DType type, float limit, std::byte* out) {
  const float value = between(-limit, limit);
  auto bits = std::bit_cast<uint32_t>(value);
  if (type != DType::kF32) bits = type == DType::kF16 ? float_to_half(value) : bits >> 16;
  const int size = dtype_bits(type) / 8;
  std::memcpy(out, &bits, size);
  return out + size;
}

std::vector<std::byte> Probe::weight_bytes(MatrixShape shape) {
  std::vector<std::byte> bytes(shape.bytes());
  std::byte* const records = bytes.data() + shape.rows * shape.value_bytes_per_row();
  const auto any_byte = [&] { return static_cast<std::byte>(below(256)); };
  if (is_quantized(shape.type)) {
    const Format format = format_of(shape.type);
    const int bits = format.table != nullptr ? 8 : format.bits;
    const float limit = 1 / static_cast<float>((format.bytes > 0 ? 128 : 1) << bits);
    std::generate(bytes.data(), records, any_byte);
    for (std::byte* out = records; out < bytes.data() + bytes.size();) {
      for (int at = 0; at < format.floats; ++at) out = put_float(format.float_type, limit, out);
      out = std::generate_n(out, format.bytes, any_byte);
      if (format.scaling == Scaling::kTableExponent)
        out[-1] = static_cast<std::byte>(120 + below(4));
    }
  } else {
    for (std::byte* out = bytes.data(); out < records;) out = put_float(shape.type, 1, out);
  }
  return bytes;
}

const Matrix* Probe::rotating_weights(MatrixShape shape, int block) {
  rows(1, shape.cols);
  Buffer factors = buffers_.back();
  weights(shape);
  matrices_.back()->rotate_input(std::move(factors), block, drawn_);
  return matrices_.back().get();
}

const Matrix* Probe::weights(MatrixShape shape, int parts) {
  const std::vector<std::byte> bytes = weight_bytes(shape);
  const int64_t value_bytes = shape.value_bytes_per_row();
  const std::byte* records = bytes.data() + shape.rows * value_bytes;
  const int64_t scale_bytes = shape.scale_bytes_per_row();
  matrices_.push_back(backend_.load_matrix(
      shape, parts, [&](int first, int count, std::byte* values, std::byte* scales) {
        std::copy_n(bytes.data() + first * value_bytes, count * value_bytes, values);
        std::copy_n(records + first * scale_bytes, count * scale_bytes, scales);
      }));
  return matrices_.back().get();
}

std::vector<std::byte*> Probe::blocks(KvShape shape, int slots) {
  const size_t bytes = backend_.kv_block_bytes(shape);
  std::vector<std::byte*> blocks(ceil_div(slots, kBlockTokens));
  for (std::byte*& block : blocks) {
    block = zeros<std::byte>(bytes);
    std::memset(block, 0xFF, bytes);
  }
  return blocks;
}

Recurrent Probe::recurrent(RecurrentBytes bytes) {
  return {.state = zeros<std::byte>(bytes.state),
          .stash = zeros<std::byte>(bytes.stash()),
          .pending = {}};
}

DeltaWeights Probe::delta_weights(DeltaShape shape) {
  return {.convolution = rows(shape.taps, channels_of(shape)).data,
          .log_decay = rows(1, shape.value_heads, -0.3F, -0.05F).data,
          .time_bias = rows(1, shape.value_heads).data,
          .gain = rows(1, shape.value_size).data,
          .epsilon = 1e-3F};
}

DeltaInputs Probe::delta_inputs(DeltaShape shape, int count) {
  return {rows(count, channels_of(shape)), rows(count, shape.value_heads * shape.value_size),
          rows(count, shape.value_heads, -3, 3), rows(count, shape.value_heads, -3, 3)};
}

}  // namespace kapitsa::metal
