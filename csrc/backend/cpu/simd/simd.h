// The vector wrappers of the instruction set being compiled, and what is built on them alike for
// all. simd/portable.h documents the interface.
#pragma once

#include <cstring>

#include "backend/cpu/kernels.h"

#ifdef KAPITSA_SANITIZE  // a check at each of the unrolled accesses would take minutes to compile
#define KAPITSA_INLINE inline
#define KAPITSA_UNROLL
#else
#define KAPITSA_INLINE inline __attribute__((always_inline))
#define KAPITSA_UNROLL _Pragma("GCC unroll 16")
#endif

namespace kapitsa::cpu::KAPITSA_ISA {

// Weights as stored.
enum class Half : uint16_t {};
enum class BFloat : uint16_t {};

constexpr int lesser(int a, int b) { return a < b ? a : b; }
constexpr int greater(int a, int b) { return a > b ? a : b; }

inline constexpr int kWordsBytes = 4 * kLanes;

}  // namespace kapitsa::cpu::KAPITSA_ISA

#include KAPITSA_ISA_HEADER

// For the innermost tile of a product, whose sums stay in registers only if it is inlined.
#ifndef KAPITSA_TILE
#define KAPITSA_TILE KAPITSA_INLINE
#endif

namespace kapitsa::cpu::KAPITSA_ISA {

// Loads `count` floats if that is less than a vector, and fills the other lanes.
KAPITSA_INLINE Floats load(const float* from, int count, float fill = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? from[lane] : fill;
  return load(lanes);
}

KAPITSA_INLINE void store(float* to, Floats x, int count) {
  if (count >= kLanes) {
    store(to, x);
    return;
  }
  float lanes[kLanes];
  store(lanes, x);
  for (int lane = 0; lane < count; ++lane) to[lane] = lanes[lane];
}

KAPITSA_INLINE Floats clamp(Floats x, float low, float high) {
  return min(max(x, splat(low)), splat(high));
}

// e^x, to about 2 ulp between -80 and 80 and constant beyond, which keeps subnormals away.
KAPITSA_INLINE Floats exp(Floats x) {
  constexpr float kLog2E = 1.44269504F;  // NOLINT(modernize-use-std-numbers)
  constexpr float kLn2High = 0x1.63p-1F;
  constexpr float kLn2Low = -2.12194440e-4F;
  // Adding this rounds to a whole number n and leaves n + 127 in the low bits.
  constexpr float kRounder = 0x1.8p23F + 127;
  constexpr float kTaylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};

  x = clamp(x, -80, 80);
  const Floats rounded = fma(x, splat(kLog2E), splat(kRounder));
  const Floats n = rounded - splat(kRounder);
  const Floats rest = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));
  Floats series = splat(1.0F / 5040);
  KAPITSA_UNROLL
  for (const float coefficient : kTaylor) series = fma(series, rest, splat(coefficient));
  return series * low_bits_as_exponent(rounded);
}

KAPITSA_INLINE Floats times_sigmoid(Floats x, Floats gate) {
  return x / (splat(1) + exp(splat(0) - gate));
}

KAPITSA_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

}  // namespace kapitsa::cpu::KAPITSA_ISA
