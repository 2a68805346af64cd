// The RMS norm, which is a step of rows.metal and may also start a small product.
#pragma once

#include "metal/common.h"

// Called by the whole threadgroup, for consecutive rows. `out` may be `in`. `parts` has a float for
// each simdgroup and row.
inline void norm_rows(device const float* in, device const float* gain, float epsilon, int rows,
                      int width, device float* out, int simd, int lane, threadgroup float* parts) {
  const int first = simd * kLanes + lane;
  for (int row = 0; row < rows; ++row) {
    device const float* values = in + row * width;
    float squares = 0.0f;
    for (int at = first; at < width; at += kThreads) squares = fma(values[at], values[at], squares);
    squares = simd_sum(squares);
    if (lane == 0) parts[row * kSimdgroups + simd] = squares;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  for (int row = 0; row < rows; ++row, in += width, out += width, parts += kSimdgroups) {
    float squares = parts[0];
    for (int other = 1; other < kSimdgroups; ++other) squares += parts[other];
    const float scale = inverse_rms(squares, width, epsilon);
    for (int at = first; at < width; at += kThreads) out[at] = in[at] * scale * gain[at];
  }
}
