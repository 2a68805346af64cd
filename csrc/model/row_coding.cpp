#include "model/row_coding.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/codes.h"
#include "base/half.h"

namespace kapitsa {
namespace {

using Bytes = std::span<const std::byte>;
using Sizes = std::array<int64_t, kMostPlanes>;

int byte_at(Bytes bytes, size_t at) { return std::to_integer<int>(bytes[at]); }

template <typename T>
T item_at(Bytes bytes, size_t index) {
  T item = 0;
  std::memcpy(&item, &bytes[index * sizeof item], sizeof item);
  return item;
}

constexpr int64_t size_of(DType type) { return dtype_bits(type) / 8; }

float float_at(DType type, Bytes bytes, size_t index) {
  if (type == DType::kF32) return item_at<float>(bytes, index);
  const auto half = item_at<uint16_t>(bytes, index);
  return type == DType::kF16 ? half_to_float(half) : bfloat_to_float(half);
}

// In a stream of bits, the lowest first.
int bits_at(Bytes bytes, size_t bits, size_t index) {
  const size_t first = index * bits / 8;
  const int next = first + 1 < bytes.size() ? byte_at(bytes, first + 1) : 0;
  return (byte_at(bytes, first) | next << 8) >> index * bits % 8 & ((1 << bits) - 1);
}

float power_of_two(int byte) { return std::bit_cast<float>(static_cast<uint32_t>(byte) << 23); }

float level(const LevelTable& table, int code) {
  return table.unit * static_cast<float>(table.levels[code]);
}

template <DType Type>
struct Floats {
  static bool fits(int64_t columns, const Sizes& bytes) {
    return bytes == Sizes{columns * size_of(Type)};
  }
  static float weight(const RowBytes& row, size_t /*columns*/, size_t at) {
    return float_at(Type, row[0], at);
  }
};

struct E4M3 {
  static bool fits(int64_t columns, const Sizes& bytes) { return bytes == Sizes{columns}; }
  static float weight(const RowBytes& row, size_t /*columns*/, size_t at) {
    const int code = byte_at(row[0], at) & 127;
    if (code == 127) return std::numeric_limits<float>::quiet_NaN();
    const float size = code < 8 ? static_cast<float>(code) * 0x1p-9F
                                : static_cast<float>(8 + code % 8) * power_of_two(117 + code / 8);
    return byte_at(row[0], at) > 127 ? -size : size;
  }
};

// One of GGUF's blocks of 32 weights, whose record is that of this native type. Then come any fifth
// bits, and then codes as in base/codes.h.
template <DType Type, int Bits>
struct GgufBlocks {
  static constexpr Format kFormat = format_of(Type);
  static constexpr int kBlockBytes = kFormat.record_size + kGroup * Bits / 8;

  static bool fits(int64_t columns, const Sizes& bytes) {
    return columns % kGroup == 0 && bytes == Sizes{columns / kGroup * kBlockBytes};
  }
  static float weight(const RowBytes& row, size_t /*columns*/, size_t at) {
    const Bytes block = row[0].subspan(at / kGroup * kBlockBytes, kBlockBytes);
    const Bytes codes = block.last(Bits == 8 ? kGroup : kGroup / 2);
    int code = code_at(Bits == 8 ? 8 : 4, static_cast<int>(at % kGroup),
                       [&](int byte) { return byte_at(codes, byte); });
    if constexpr (Bits == 5)
      code |= bits_at(block.subspan(kFormat.record_size), 1, at % kGroup) << 4;
    if constexpr (kFormat.scaling == Scaling::kTableExponent) {
      return power_of_two(byte_at(block, 0)) * level(kE2M1Levels, code);
    }
    const float scale = float_at(DType::kF16, block, 0);
    if constexpr (kFormat.scaling == Scaling::kTable) return scale * level(kIq4Levels, code);
    if constexpr (kFormat.scaling == Scaling::kAffine) {
      return scale * static_cast<float>(code) + float_at(DType::kF16, block, 1);
    }
    return scale * static_cast<float>(code - (1 << (Bits - 1)));
  }
};

// The bits and the size of a group follow from the planes.
template <DType Type>
struct MlxAffine {
  static bool fits(int64_t columns, const Sizes& bytes) {
    const int64_t groups = bytes[1] / size_of(Type);
    return bytes[0] > 0 && bytes[0] <= columns && 8 * bytes[0] % columns == 0 && groups > 0 &&
           columns % groups == 0 && bytes[2] == bytes[1];
  }
  static float weight(const RowBytes& row, size_t columns, size_t at) {
    const size_t group = at * (row[1].size() / size_of(Type)) / columns;
    const int code = bits_at(row[0], 8 * row[0].size() / columns, at);
    return float_at(Type, row[1], group) * static_cast<float>(code) + float_at(Type, row[2], group);
  }
};

struct MlxFp4 {
  static bool fits(int64_t columns, const Sizes& bytes) {
    return columns % kGroup == 0 && bytes == Sizes{columns / 2, columns / kGroup};
  }
  static float weight(const RowBytes& row, size_t /*columns*/, size_t at) {
    return power_of_two(byte_at(row[1], at / kGroup)) * level(kE2M1Levels, bits_at(row[0], 4, at));
  }
};

template <typename Coding>
constexpr RowCoding named(std::string_view name) {
  return {name, Coding::fits, [](const RowBytes& row, std::span<float> out) {
            for (size_t at = 0; at < out.size(); ++at)
              out[at] = Coding::weight(row, out.size(), at);
          }};
}

constexpr auto kA4G32F16 = static_cast<DType>(static_cast<int>(DType::kFirstAffine) + 1);

constexpr std::array kCodings = {
    named<Floats<DType::kF32>>("f32"),
    named<Floats<DType::kF16>>("f16"),
    named<Floats<DType::kBF16>>("bf16"),
    named<E4M3>("f8_e4m3"),
    named<GgufBlocks<DType::kQ4, 4>>("q4_0"),
    named<GgufBlocks<kA4G32F16, 4>>("q4_1"),
    named<GgufBlocks<DType::kQ4, 5>>("q5_0"),
    named<GgufBlocks<kA4G32F16, 5>>("q5_1"),
    named<GgufBlocks<DType::kQ8, 8>>("q8_0"),
    named<GgufBlocks<DType::kIq4, 4>>("iq4_nl"),
    named<GgufBlocks<DType::kMxfp4, 4>>("mxfp4"),
    named<MlxAffine<DType::kF32>>("u32,f32,f32"),
    named<MlxAffine<DType::kF16>>("u32,f16,f16"),
    named<MlxAffine<DType::kBF16>>("u32,bf16,bf16"),
    named<MlxFp4>("u32,u8"),
};

}  // namespace

const RowCoding* find_row_coding(std::string_view name) {
  const auto* found = std::ranges::find(kCodings, name, &RowCoding::name);
  return found != kCodings.end() ? found : nullptr;
}

}  // namespace kapitsa
