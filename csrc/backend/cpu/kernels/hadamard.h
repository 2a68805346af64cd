// The Walsh-Hadamard transform, which spreads a few large values over a block before it is rounded.
#pragma once

#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {

// Of two lanes this far apart, the first gets their sum and the second their difference.
template <int Distance>
KAPITSA_INLINE Floats butterfly(Floats x) {
  static constexpr auto kSigns = [] {
    struct {
      float lane[kLanes];
    } signs = {};
    for (int i = 0; i < kLanes; ++i) signs.lane[i] = (i & Distance) == 0 ? 1 : -1;
    return signs;
  }();
  return fma(x, load(kSigns.lane), swap_lanes<Distance>(x));
}

// values[i] becomes the sum over j of values[j] * (-1)^popcount(i & j), which lengthens them by
// sqrt(size). `size` is a power of two, and at least kLanes. The nearest pairs are added first.
KAPITSA_INLINE void hadamard(float* values, int size) {
  for (int at = 0; at < size; at += kLanes) {
    store(values + at, butterfly<8>(butterfly<4>(butterfly<2>(butterfly<1>(load(values + at))))));
  }
  int distance = kLanes;
  for (; 4 * distance <= size; distance *= 4) {  // two steps at once
    for (int first = 0; first < size; first += 4 * distance) {
      for (float* at = values + first; at < values + first + distance; at += kLanes) {
        const Floats x[] = {load(at), load(at + distance), load(at + 2 * distance),
                            load(at + 3 * distance)};
        store(at, (x[0] + x[1]) + (x[2] + x[3]));
        store(at + distance, (x[0] - x[1]) + (x[2] - x[3]));
        store(at + 2 * distance, (x[0] + x[1]) - (x[2] + x[3]));
        store(at + 3 * distance, (x[0] - x[1]) - (x[2] - x[3]));
      }
    }
  }
  for (int at = 0; at + distance < size; at += kLanes) {
    const Floats low = load(values + at);
    const Floats high = load(values + at + distance);
    store(values + at, low + high);
    store(values + at + distance, low - high);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
