// 8x8 matrices, spread over a simdgroup. Each lane holds two neighbouring columns of one row.
// Apple does not document which, so the self-test would notice a GPU that differs.
#pragma once

#include "metal/common.h"

inline int tile_row(int lane) { return (lane >> 2 & 4) | (lane >> 1 & 3); }
inline int tile_column(int lane) { return (lane >> 1 & 4) | (lane << 1 & 2); }

// a * b + sums. An element depends only on its own row of a and its own column of b.
INLINE float2 multiply_tiles(float2 a, float2 b, float2 sums) {
  simdgroup_matrix<float, 8, 8> left;
  simdgroup_matrix<float, 8, 8> right;
  simdgroup_matrix<float, 8, 8> before;
  simdgroup_matrix<float, 8, 8> after;
  UNROLL for (int at = 0; at < 2; ++at) {
    left.thread_elements()[at] = a[at];
    right.thread_elements()[at] = b[at];
    before.thread_elements()[at] = sums[at];
  }
  simdgroup_multiply_accumulate(after, left, right, before);
  return float2(after.thread_elements()[0], after.thread_elements()[1]);
}

// Over the four lanes that hold one row.
inline float tile_row_sum(float value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, 8);
}

inline float tile_row_max(float value) {
  value = max(value, simd_shuffle_xor(value, 1));
  return max(value, simd_shuffle_xor(value, 8));
}

// Over the eight lanes that hold one column. All get the same bits.
inline float tile_column_sum(float value) {
  value += simd_shuffle_xor(value, 2);
  value += simd_shuffle_xor(value, 4);
  return value + simd_shuffle_xor(value, 16);
}

// One step of two such sums. The lower lane of each pair goes on with `a`, and the upper with `b`.
inline float add_and_part(float a, float b, int lane, ushort mask) {
  const bool upper = (lane & mask) != 0;
  return (upper ? b : a) + simd_shuffle_xor(upper ? a : b, mask);
}

// The bits of tile_column_sum for four values, in fewer instructions.
inline float4 tile_column_sums(float2 a, float2 b, int lane) {
  const float first = add_and_part(a.x, a.y, lane, 2);
  float sum = add_and_part(first, add_and_part(b.x, b.y, lane, 2), lane, 4);
  sum += simd_shuffle_xor(sum, 16);
  float4 sums;
  UNROLL for (int at = 0; at < 4; ++at) sums[at] = simd_shuffle(sum, ushort((lane & 9) | 2 * at));
  return sums;
}
