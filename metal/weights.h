// Reads weights in the canonical layout. See docs/native-file.md.
//
// A type whose group has one scale and no bias is read raw: a product multiplies the codes, and
// scales their sum. So are MLX's usual 4-bit types, whose bias spans.h applies to a sum of inputs.
// Other affine types and the two-level ones are read as weight = factor * code + bias.
#pragma once

#include "metal/common.h"

constant constexpr int kGroupColumns = 32;

enum Form : int { kRaw, kBiased, kStepped, kHalfSpans, kBfloatSpans };

constexpr int group_bytes(int kind) {
  return kind == kFloats      ? 128
         : kind < kFourBits   ? 64
         : kind == kEightBits ? 32
         : kind == kSixBits   ? 24
                              : 16;
}

// One output's weights.
struct WeightRow {
  constant Weights* weights;
  device const uint8_t* values;
  device const uint8_t* records;
};

INLINE void find_row(constant Weights& weights, int index, thread WeightRow& row) {
  row.weights = &weights;
  row.values = weights.values + int64_t(index) * weights.value_stride;
  row.records = weights.records + int64_t(index) * weights.record_stride;
}

// Four values from `at` on. Unless all are known to exist, those from `end` on read as zero.
template <bool Whole>
INLINE float4 load_floats(device const float* row, int at, int end) {
  if (Whole) return float4(*reinterpret_cast<device const packed_float4*>(row + at));
  float4 values = float4(0.0f);
  UNROLL for (int i = 0; i < 4; ++i) {
    if (at + i < end) values[i] = row[at + i];
  }
  return values;
}

template <bool Whole>
INLINE ushort4 load_shorts(device const ushort* row, int at, int end) {
  if (Whole) return ushort4(*reinterpret_cast<device const packed_ushort4*>(row + at));
  ushort4 values = ushort4(0);
  UNROLL for (int i = 0; i < 4; ++i) {
    if (at + i < end) values[i] = row[at + i];
  }
  return values;
}

inline float record_half(device const uint8_t* record, int index) {
  return float(as_type<half>(reinterpret_cast<device const ushort*>(record)[index]));
}

// An affine record's factor and bias, if they have 16 bits each.
INLINE float2 short_pair(uint word, int storage) {
  if (storage == kHalves) return float2(as_type<half2>(word));
  return float2(as_type<float>(word << 16), as_type<float>(word & 0xFFFF0000u));
}

INLINE float2 record_pair(device const uint8_t* record, int storage) {
  device const uint* words = reinterpret_cast<device const uint*>(record);
  const uint word = words[0];
  if (storage != kFloats) return short_pair(word, storage);
  return float2(as_type<float>(word), as_type<float>(words[1]));
}

// For each side of a group: columns 0 to 15, and 16 to 31. In spans.h, for each of two spans.
struct Scale {
  float2 factor;
  float2 bias;
};

// The branches are uniform, and a product takes them once for 32 weights.
INLINE void read_steps(constant Weights& weights, device const uint8_t* record, int index,
                       float centre, thread Scale& scale) {
  device const int8_t* bytes = reinterpret_cast<device const int8_t*>(record);
  scale.factor = float2(record_half(record, 0));
  if (weights.scales == kTwoLevel) {
    scale.factor *= float(bytes[4 + (index & 7)]);
    scale.bias = float2(-record_half(record, 1) * float(bytes[12 + (index & 7)]));
  } else if (weights.scales == kHalfFloors) {
    device const int8_t* steps = bytes + 4 + 2 * (index & 7);
    scale.factor *= float2(float(steps[0]), float(steps[1]));
    scale.bias = -record_half(record, 1) * float2(float(steps[16]), float(steps[17]));
  } else {
    scale.factor *= float2(float(bytes[2 + 2 * (index & 7)]), float(bytes[3 + 2 * (index & 7)]));
    scale.bias = scale.factor * -centre;
  }
}

INLINE float table_scale(constant Weights& weights, device const uint8_t* record, int index) {
  if (weights.scales == kTableExponent) return as_type<float>(uint(record[0]) << 23);
  const float scale = record_half(record, 0);
  if (weights.scales == kTable) return scale;
  return scale * float(reinterpret_cast<device const int8_t*>(record)[2 + (index & 7)]);
}

template <int Kind, int Form>
INLINE void read_scale(const thread WeightRow& row, int index, thread Scale& scale) {
  scale.factor = float2(1.0f);
  scale.bias = float2(0.0f);
  if (Kind < kFourBits) return;
  constant Weights& weights = *row.weights;
  device const uint8_t* record = row.records + (index >> weights.span_shift) * weights.record_size;
  if (Kind == kLevels) {
    scale.factor = float2(table_scale(weights, record, index));
  } else if (Form == kRaw) {
    // Raw codes lie at the top of a byte, where they get a sign.
    const float shifted = Kind == kFourBits ? 0.0625f : Kind == kSixBits ? 0.25f : 1.0f;
    scale.factor = float2(record_half(row.records, index) * shifted);
  } else if (Form == kBiased) {
    const float2 pair = record_pair(record, weights.record_storage);
    scale.factor = float2(pair.x);
    scale.bias = float2(pair.y);
  } else {
    read_steps(weights, record, index, Kind == kFourBits ? 8.0f : 32.0f, scale);
  }
}

// Four columns of a group from 4 * quad on, and the four that lie 16 further.
struct Quad {
  float4 low;
  float4 high;
};

template <int Kind, bool Whole>
INLINE float4 load_unquantized(device const uint8_t* values, int quad, int at, int columns) {
  if (Kind == kFloats) {
    return load_floats<Whole>(reinterpret_cast<device const float*>(values) + 4 * quad, at,
                              columns - 4 * quad);
  }
  const ushort4 bits = load_shorts<Whole>(reinterpret_cast<device const ushort*>(values) + 4 * quad,
                                          at, columns - 4 * quad);
  return Kind == kHalves ? float4(as_type<half4>(bits)) : as_type<float4>(uint4(bits) << 16);
}

template <int Kind, int Form>
INLINE float4 load_quantized(constant Weights& weights, device const uint* words, int start,
                             int quad, int side, const thread Scale& scale) {
  const uint word = (words + quad)[start + (Kind == kEightBits ? 4 * side : 0)];
  if (Form == kRaw && Kind == kEightBits) return float4(as_type<char4>(word));
  if (Form == kRaw && Kind == kFourBits) {
    return float4(as_type<char4>((word ^ 0x88888888u) << (4 - 4 * side) & 0xF0F0F0F0u));
  }
  uint codes = Kind == kEightBits ? word ^ 0x80808080u : word >> (4 * side) & 0x0F0F0F0Fu;
  if (Kind == kSixBits) {
    codes |= ((words + quad / 2)[start + 4] >> (4 * (quad % 2) + 2 * side) & 0x03030303u) << 4;
  }
  const uchar4 four = as_type<uchar4>(codes);
  if (Kind == kLevels) {
    return float4(weights.levels[four.x], weights.levels[four.y], weights.levels[four.z],
                  weights.levels[four.w]);
  }
  if (Form >= kHalfSpans) return float4(four);
  if (Form == kRaw) return float4(as_type<char4>(codes << 2 ^ 0x80808080u));
  return fma(float4(four), float4(scale.factor[side]), float4(scale.bias[side]));
}

// From group `first + further`, which must exist. Where `further` is a constant, it costs no
// arithmetic. Raw values have yet to be multiplied by the scale's factor.
template <int Kind, int Form, bool Whole>
INLINE void load_quad(const thread WeightRow& row, int first, int further, int quad,
                      const thread Scale& scale, thread Quad& out) {
  device const uint8_t* values = row.values + first * group_bytes(Kind);
  if (Kind < kFourBits) {
    const int columns = row.weights->columns - first * kGroupColumns;
    out.low = load_unquantized<Kind, Whole>(values, quad, further * kGroupColumns, columns);
    out.high = load_unquantized<Kind, Whole>(values, quad, further * kGroupColumns + 16, columns);
    return;
  }
  device const uint* words = reinterpret_cast<device const uint*>(values);
  const int start = further * group_bytes(Kind) / 4;
  out.low = load_quantized<Kind, Form>(*row.weights, words, start, quad, 0, scale);
  out.high = load_quantized<Kind, Form>(*row.weights, words, start, quad, 1, scale);
}
