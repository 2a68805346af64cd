// The hash behind keyed random numbers. No library calls, so that GPU kernels can include it too.
#pragma once

#ifndef __METAL_VERSION__
#include <cstdint>
#endif

namespace kapitsa {

// The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
constexpr uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
  return x ^ (x >> 31);
}

constexpr uint64_t mix(uint64_t key, uint64_t value) {
  const uint64_t golden_gamma = 0x9E3779B97F4A7C15U;
  return mix(key + (value + 1) * golden_gamma);
}

// A token's noise at this position is made from mix(key, token).
constexpr uint64_t noise_key(uint64_t seed, int64_t position) {
  return mix(mix(0, seed), position);
}

}  // namespace kapitsa
