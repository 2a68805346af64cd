// The RMS norm, which is a step of rows.metal and may also start a small product.
#pragma once

#include "metal/common.h"

// Called by the whole threadgroup. `out` may be `in`. `parts` has a float for each simdgroup.
inline void norm_row(device const float* in, device const float* gain, float epsilon, int width,
                     device float* out, int simd, int lane, threadgroup float* parts) {
  const int first = simd * kLanes + lane;
  float squares = 0.0f;
  for (int at = first; at < width; at += kThreads) squares = fma(in[at], in[at], squares);
  squares = simd_sum(squares);
  if (lane == 0) parts[simd] = squares;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  squares = parts[0];
  for (int other = 1; other < kSimdgroups; ++other) squares += parts[other];
  const float scale = inverse_rms(squares, width, epsilon);
  for (int at = first; at < width; at += kThreads) out[at] = in[at] * scale * gain[at];
}
