// Reads weights in the canonical layout. See docs/native-file.md.
//
// A weight is factor * code + bias. Codes are read raw, so that a product can multiply them and
// then scale their sum. Floats and a table's levels count as codes.
#pragma once

#include "metal/common.h"

constant constexpr int kGroupColumns = 32;
constant constexpr int kSideColumns = kGroupColumns / 2;

// A kind is a Storage, a Scales and the Storage of a record's floats. Each product kernel passes a
// constant, so inlining leaves no branch on it.
constexpr int kind_of(int storage, int scales, int floats) {
  return storage | scales << 4 | floats << 8;
}
constexpr int storage_of(int kind) { return kind & 15; }
constexpr int scales_of(int kind) { return kind >> 4 & 15; }
constexpr int floats_of(int kind) { return kind >> 8; }

constexpr bool has_bias(int kind) {
  return scales_of(kind) == kAffine || scales_of(kind) == kTwoLevel ||
         scales_of(kind) == kHalfFloors;
}

// Such codes are read at the top of a byte, where they get a sign.
constexpr bool is_centred(int kind) {
  return scales_of(kind) == kSymmetric || scales_of(kind) == kTwoLevelHalves;
}

constexpr int group_bytes(int storage) {
  return storage == kFloats      ? 128
         : storage < kTwoBits    ? 64
         : storage == kEightBits ? 32
         : storage == kSixBits   ? 24
         : storage == kTwoBits   ? 8
                                 : 16;
}

// One output's weights.
struct WeightRow {
  constant Weights* weights;
  device const uint8_t* values;
  device const uint8_t* records;
  threadgroup const float2* levels;  // see list_levels
};

INLINE void find_row(constant Weights& weights, int index, threadgroup const float2* levels,
                     thread WeightRow& row) {
  row.weights = &weights;
  row.values = weights.values + int64_t(index) * weights.value_stride;
  row.records = weights.records + int64_t(index) * weights.record_stride;
  row.levels = levels;
}

// Called by the whole threadgroup. It lists both levels of each byte, so a load gives two weights.
constant constexpr int kLevelPairs = 256;
inline void list_levels(constant Weights& weights, int first, threadgroup float2* levels) {
  for (int at = first; at < kLevelPairs; at += kThreads) {
    levels[at] = float2(weights.levels[at % 16], weights.levels[at / 16]);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // all levels are listed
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
INLINE float2 load_two_floats(device const float* row, int at, int end) {
  if (Whole) return float2(*reinterpret_cast<device const packed_float2*>(row + at));
  return float2(at < end ? row[at] : 0.0f, at + 1 < end ? row[at + 1] : 0.0f);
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

INLINE float2 short_pair(uint word, int storage) {
  if (storage == kHalves) return float2(as_type<half2>(word));
  return float2(as_type<float>(word << 16), as_type<float>(word & 0xFFFF0000u));
}

// A record's first float, and its first two.
INLINE float record_half(device const uint8_t* record) {
  return float(*reinterpret_cast<device const half*>(record));
}

INLINE float2 record_pair(device const uint8_t* record, int storage) {
  if (storage == kFloats) return float2(*reinterpret_cast<device const packed_float2*>(record));
  return short_pair(*reinterpret_cast<device const uint*>(record), storage);
}

// The functions below read group `first + further`. Where `further` is a constant, it costs no
// arithmetic. Unless the group is known to exist, the row's last one stands in for later ones.
template <bool Whole>
INLINE void keep_in_row(const thread WeightRow& row, thread int& first, thread int& further) {
  if (Whole) return;
  first = min(first + further, (row.weights->columns - 1) / kGroupColumns);
  further = 0;
}

// The factor (x) and the bias (y) of one side of a group: columns 0 to 15, or 16 to 31. `further`
// must not cross a multiple of 4 groups.
template <bool Whole>
INLINE float2 read_scale(const thread WeightRow& row, int kind, int first, int further, int side) {
  const int scales = scales_of(kind);
  if (scales == kUnscaled) return float2(1.0f, 0.0f);
  keep_in_row<Whole>(row, first, further);
  const int shift = row.weights->span_shift;
  device const uint8_t* record = row.records + (first >> shift) * row.weights->record_size;
  const int storage = storage_of(kind);
  const float unit = storage == kTwoBits    ? 0.015625f
                     : storage == kFourBits ? 0.0625f
                     : storage == kSixBits  ? 0.25f
                                            : 1.0f;

  // A record with steps serves 8 groups.
  device const int8_t* bytes = reinterpret_cast<device const int8_t*>(record);
  if (scales == kTableSteps) {
    return float2(record_half(record) * float((bytes + (first & 7))[2 + further]), 0.0f);
  }
  if (scales == kTwoLevelHalves || scales == kTableHalves) {
    const int8_t step = (bytes + 2 * (first & 7))[2 + 2 * further + side];
    return float2(record_half(record) * unit * float(step), 0.0f);
  }
  if (scales == kTwoLevel || scales == kHalfFloors) {
    const int sides = scales == kHalfFloors ? 2 : 1;
    device const int8_t* step = bytes + sides * (first & 7) + (4 + sides * further + side % sides);
    const float2 pair = record_pair(record, kHalves);
    return float2(pair.x * float(step[0]), -pair.y * float(step[8 * sides]));
  }

  record += (further >> shift) * row.weights->record_size;
  if (scales == kTableExponent) return float2(as_type<float>(uint(record[0]) << 23), 0.0f);
  if (scales != kAffine) return float2(record_half(record) * unit, 0.0f);
  const float2 pair = record_pair(record, floats_of(kind));
  // Eight bits are stored and read as the code less 128.
  return storage == kEightBits ? float2(pair.x, fma(128.0f, pair.x, pair.y)) : pair;
}

// Four columns of a group from 4 * quad on, and the four that lie 16 further.
struct Quad {
  float4 low;
  float4 high;
};

template <bool Whole>
INLINE float4 load_unquantized(device const uint8_t* values, int storage, int quad, int at,
                               int end) {
  if (storage == kFloats) {
    return load_floats<Whole>(reinterpret_cast<device const float*>(values) + 4 * quad, at,
                              end - 4 * quad);
  }
  const uint2 words = as_type<uint2>(load_shorts<Whole>(
      reinterpret_cast<device const ushort*>(values) + 4 * quad, at, end - 4 * quad));
  const float2 first = short_pair(words.x, storage);
  const float2 second = short_pair(words.y, storage);
  return float4(first.x, first.y, second.x, second.y);
}

// One side's four codes of 4 or 6 bits. `tops` has the latter's top bits, in bits 4 to 7 of a byte.
INLINE float4 unpack_side(int kind, uint word, uint tops, int side) {
  if (!is_centred(kind)) {
    uint codes = word >> (4 * side) & 0x0F0F0F0Fu;
    if (storage_of(kind) == kSixBits) codes |= tops >> (2 * side) & 0x30303030u;
    return float4(as_type<uchar4>(codes));
  }
  if (storage_of(kind) == kFourBits) {
    return float4(as_type<char4>((word ^ 0x88888888u) << (4 - 4 * side) & 0xF0F0F0F0u));
  }
  const uint lows = (side == 0 ? word << 2 : word >> 2) & 0x3C3C3C3Cu;
  return float4(as_type<char4>(lows | (tops << (2 - 2 * side) & 0xC0C0C0C0u)));
}

// A word of 2-bit codes holds two quads.
INLINE void unpack_two_bits(int kind, uint word, int quad, thread Quad& out) {
  if (is_centred(kind)) {
    word = (word ^ 0xAAAAAAAAu) << (4 - 4 * (quad % 2));
    out.low = float4(as_type<char4>(word << 2 & 0xC0C0C0C0u));
    out.high = float4(as_type<char4>(word & 0xC0C0C0C0u));
  } else {
    word >>= 4 * (quad % 2);
    out.low = float4(as_type<uchar4>(word & 0x03030303u));
    out.high = float4(as_type<uchar4>(word >> 2 & 0x03030303u));
  }
}

// Floats past the row's end read as zero.
template <bool Whole>
INLINE void load_quad(const thread WeightRow& row, int kind, int first, int further, int quad,
                      thread Quad& out) {
  const int storage = storage_of(kind);
  if (storage >= kTwoBits) keep_in_row<Whole>(row, first, further);
  device const uint8_t* values = row.values + first * group_bytes(storage);
  if (storage < kTwoBits) {
    const int at = further * kGroupColumns;
    const int end = row.weights->columns - first * kGroupColumns;
    out.low = load_unquantized<Whole>(values, storage, quad, at, end);
    out.high = load_unquantized<Whole>(values, storage, quad, at + kSideColumns, end);
    return;
  }
  device const uint* words = reinterpret_cast<device const uint*>(values);
  const int start = further * group_bytes(storage) / 4;
  const uint word = (words + (storage == kTwoBits ? quad / 2 : quad))[start];
  if (storage == kTwoBits) {
    unpack_two_bits(kind, word, quad, out);
  } else if (storage == kEightBits) {
    out.low = float4(as_type<char4>(word));
    out.high = float4(as_type<char4>((words + quad)[start + 4]));
  } else if (storage == kLevels) {
    const ulong4 bytes = ulong4(as_type<uchar4>(word));  // or each is loaded by itself
    const float2 pairs[4] = {row.levels[bytes.x], row.levels[bytes.y], row.levels[bytes.z],
                             row.levels[bytes.w]};
    out.low = float4(pairs[0].x, pairs[1].x, pairs[2].x, pairs[3].x);
    out.high = float4(pairs[0].y, pairs[1].y, pairs[2].y, pairs[3].y);
  } else {
    const uint signs = is_centred(kind) ? 0xAAAAAAAAu : 0u;
    const uint tops =
        storage == kSixBits ? ((words + quad / 2)[start + 4] ^ signs) << (4 - 4 * (quad % 2)) : 0u;
    out.low = unpack_side(kind, word, tops, 0);
    out.high = unpack_side(kind, word, tops, 1);
  }
}
