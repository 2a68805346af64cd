// The Walsh-Hadamard transform, as in the CPU's kernels/hadamard.h.
#pragma once

#include "metal/common.h"

// Called by all lanes of a simdgroup, each with one of 32 values.
inline float hadamard_of_lanes(float value, int lane) {
  UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
    const float other = simd_shuffle(value, ushort(lane ^ distance));
    value = (lane & distance) == 0 ? value + other : other - value;
  }
  return value;
}
