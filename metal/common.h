// What every shader starts with. tests/metal/test_shader_lint.py lists what shaders must avoid.
#pragma once

#include <metal_stdlib>

#include "metal/arguments.h"

// The exactness contract: two copies of a function must round alike, so every FMA is written out.
#pragma clang fp contract(off)

using namespace metal;
using namespace kapitsa;
using namespace kapitsa::shader;

// clang-format off
#define KERNEL(name, Arguments)                                     \
  [[max_total_threads_per_threadgroup(kMostSimdgroups * kLanes)]]   \
  kernel void name(constant Arguments& args [[buffer(0)]],          \
                   uint3 group [[threadgroup_position_in_grid]],    \
                   ushort simd [[simdgroup_index_in_threadgroup]],  \
                   ushort lane [[thread_index_in_simdgroup]])
// clang-format on

// An array stays in registers only if every index into it is a constant.
#define UNROLL _Pragma("clang loop unroll(full)")
#define INLINE inline __attribute__((always_inline))

constant constexpr float kLowest = -3e38f;

// The number of a simdgroup, or of a thread, along one axis of the grid.
inline int simd_number(uint group, int simd) { return int(group) * kSimdgroups + simd; }
inline int thread_number(uint group, int simd, int lane) {
  return simd_number(group, simd) * kLanes + lane;
}

inline device float* row_of(constant RowsView& rows, int row) {
  return rows.data + int64_t(row) * rows.width;
}

inline float times_sigmoid(float value, float gate) { return value / (1.0f + precise::exp(-gate)); }
inline float silu(float x) { return times_sigmoid(x, x); }

inline float inverse_rms(float squares, int count, float epsilon) {
  return 1.0f / precise::sqrt(squares / float(count) + epsilon);
}

// Exactly 1 at the highest score, whatever the library's exp does at 0.
inline float softmax_weight(float score, float highest) {
  return score == highest ? 1.0f : precise::exp(score - highest);
}

// log(1 + x) for x from -1/2 to 1, which Metal lacks. The series of 2 atanh(z) has |z| <= 1/3
// there.
inline float log_one_plus(float x) {
  const float z = x / (2.0f + x);
  float sum = 0.0f;
  UNROLL for (int power = 15; power > 0; power -= 2) sum = fma(sum, z * z, 1.0f / float(power));
  return 2.0f * z * sum;
}

// Called by all lanes of a simdgroup.
inline float sum_of_squares(device const float* values, int count, int lane) {
  float squares = 0.0f;
  for (int at = lane; at < count; at += kLanes) squares = fma(values[at], values[at], squares);
  return simd_sum(squares);
}
