// Reads weights in the canonical layout, a group of 32 columns to a lane. See docs/native-file.md.
#pragma once

#include "metal/common.h"

constant constexpr int kGroupColumns = 32;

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

inline float record_float(device const uint8_t* record, int storage, int index) {
  if (storage == kFloats) return reinterpret_cast<device const float*>(record)[index];
  const ushort bits = reinterpret_cast<device const ushort*>(record)[index];
  return storage == kHalves ? float(as_type<half>(bits)) : as_type<float>(uint(bits) << 16);
}

struct Group {
  uint4 low;     // the first 16 bytes of codes
  uint4 high;    // and any others
  float2 scale;  // for each side: columns 0 to 15, and 16 to 31
  float2 bias;
  device const uint8_t* row;
  int first;
};

// Every kind of record comes down to weight = scale * code + bias. The branches are uniform, and
// are taken once for 32 weights.
INLINE void read_record(constant Weights& weights, device const uint8_t* record, int index,
                        float centre, thread Group& group) {
  device const int8_t* bytes = reinterpret_cast<device const int8_t*>(record);
  group.scale = float2(record_float(record, weights.record_storage, 0));
  if (weights.scales == kHalfFloors) {
    device const int8_t* steps = bytes + 4 + 2 * (index & 7);
    group.scale *= float2(float(steps[0]), float(steps[1]));
    group.bias = -record_float(record, kHalves, 1) * float2(float(steps[16]), float(steps[17]));
  } else if (weights.scales == kAffine) {
    group.bias = float2(record_float(record, weights.record_storage, 1));
  } else if (weights.scales == kTwoLevel) {
    group.scale *= float(bytes[4 + (index & 7)]);
    group.bias = float2(-record_float(record, kHalves, 1) * float(bytes[12 + (index & 7)]));
  } else {
    if (weights.scales == kTwoLevelHalves) {
      group.scale *= float2(float(bytes[2 + 2 * (index & 7)]), float(bytes[3 + 2 * (index & 7)]));
    }
    group.bias = group.scale * -centre;
  }
}

INLINE float table_scale(constant Weights& weights, device const uint8_t* record, int index) {
  if (weights.scales == kTableExponent) return as_type<float>(uint(record[0]) << 23);
  const float scale = record_float(record, kHalves, 0);
  if (weights.scales == kTable) return scale;
  return scale * float(reinterpret_cast<device const int8_t*>(record)[2 + (index & 7)]);
}

// A quantised group past the row's end repeats the last one, for the caller to multiply by zero.
template <int Kind>
INLINE void load_group(constant Weights& weights, int row, int index, thread Group& group) {
  group.row = weights.values + int64_t(row) * weights.value_stride;
  group.first = index * kGroupColumns;
  if (Kind < kFourBits) return;
  index = min(index, (weights.columns - 1) / kGroupColumns);
  if (Kind == kSixBits) {
    device const uint2* words = reinterpret_cast<device const uint2*>(group.row) + 3 * index;
    group.low = uint4(words[0].x, words[0].y, words[1].x, words[1].y);
    // The top bits, moved to where each quad finds its own at the bottom of a word.
    group.high = uint4(words[2].x, words[2].x >> 4, words[2].y, words[2].y >> 4);
  } else {
    device const uint4* words = reinterpret_cast<device const uint4*>(group.row);
    group.low = words[Kind == kEightBits ? 2 * index : index];
    if (Kind == kEightBits) group.high = words[2 * index + 1];
  }
  device const uint8_t* record = weights.records + int64_t(row) * weights.record_stride +
                                 (index >> weights.span_shift) * weights.record_size;
  if (Kind == kLevels) {
    group.scale = float2(table_scale(weights, record, index));
    return;
  }
  read_record(weights, record, index,
              Kind == kFourBits  ? 8.0f
              : Kind == kSixBits ? 32.0f
                                 : 128.0f,
              group);
}

// The group's four weights from column 16 * side + 4 * quad on.
template <int Kind, bool Whole>
INLINE float4 weights_of(constant Weights& weights, const thread Group& group, int side, int quad) {
  const int columns = weights.columns;
  const int at = group.first + 16 * side + 4 * quad;
  if (Kind == kFloats) {
    return load_floats<Whole>(reinterpret_cast<device const float*>(group.row), at, columns);
  }
  if (Kind < kFourBits) {
    const ushort4 bits =
        load_shorts<Whole>(reinterpret_cast<device const ushort*>(group.row), at, columns);
    return Kind == kHalves ? float4(as_type<half4>(bits)) : as_type<float4>(uint4(bits) << 16);
  }
  uint codes = group.low[quad] >> (4 * side) & 0x0F0F0F0Fu;
  if (Kind == kLevels) {
    const uchar4 four = as_type<uchar4>(codes);
    return group.scale[side] * float4(weights.levels[four.x], weights.levels[four.y],
                                      weights.levels[four.z], weights.levels[four.w]);
  }
  if (Kind == kSixBits) codes |= (group.high[quad] >> (2 * side) & 0x03030303u) << 4;
  if (Kind == kEightBits) codes = (side == 0 ? group.low[quad] : group.high[quad]) ^ 0x80808080u;
  return fma(float4(as_type<uchar4>(codes)), float4(group.scale[side]), float4(group.bias[side]));
}
