// Plain C++ for any processor, and the definition of what the other instruction sets must do.
// Include simd.h instead of this file.
#pragma once

#include <bit>
#include <cmath>

#include "base/half.h"

// This set alone may call inline functions from outside: it is compiled with the same flags.
namespace kapitsa::cpu::portable {

// How many vectors of sums fit in registers: of floats, and of integers as rows by vectors.
inline constexpr int kFloatSums = 4;
inline constexpr int kDotRows = 1;
inline constexpr int kDotVectors = 1;

struct Floats {
  float lane[kLanes];
};

template <typename Lane>
KAPITSA_INLINE Floats each_lane(Lane value_of) {
  Floats x;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (int lane = 0; lane < kLanes; ++lane) x.lane[lane] = value_of(lane);
  return x;
}

KAPITSA_INLINE Floats splat(float value) {
  return each_lane([=](int) { return value; });
}
KAPITSA_INLINE Floats load(const float* from) {
  return each_lane([=](int i) { return from[i]; });
}
KAPITSA_INLINE Floats load(const Half* from) {
  return each_lane([=](int i) { return half_to_float(static_cast<uint16_t>(from[i])); });
}
KAPITSA_INLINE Floats load(const BFloat* from) {
  return each_lane([=](int i) { return bfloat_to_float(static_cast<uint16_t>(from[i])); });
}
KAPITSA_INLINE void store(float* to, const Floats& x) { std::memcpy(to, x.lane, sizeof x.lane); }
KAPITSA_INLINE void store(Half* to, const Floats& x) {
  for (int i = 0; i < kLanes; ++i) to[i] = Half{float_to_half(x.lane[i])};
}

KAPITSA_INLINE Floats operator+(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lane[i] + b.lane[i]; });
}
KAPITSA_INLINE Floats operator-(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lane[i] - b.lane[i]; });
}
KAPITSA_INLINE Floats operator*(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lane[i] * b.lane[i]; });
}
KAPITSA_INLINE Floats operator/(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lane[i] / b.lane[i]; });
}
KAPITSA_INLINE Floats min(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lane[i] < b.lane[i] ? a.lane[i] : b.lane[i]; });
}
KAPITSA_INLINE Floats max(const Floats& a, const Floats& b) {
  return each_lane([&](int i) { return a.lane[i] > b.lane[i] ? a.lane[i] : b.lane[i]; });
}

// a * b + c. It rounds twice on processors that would need a library call to round once.
KAPITSA_INLINE Floats fma(const Floats& a, const Floats& b, const Floats& c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
  return each_lane([&](int i) { return std::fma(a.lane[i], b.lane[i], c.lane[i]); });
#else
  return a * b + c;
#endif
}

// Each lane's bits, shifted left by 23.
KAPITSA_INLINE Floats low_bits_as_exponent(const Floats& x) {
  return each_lane(
      [&](int i) { return std::bit_cast<float>(std::bit_cast<uint32_t>(x.lane[i]) << 23); });
}

// Adds the upper half of the lanes to the lower half until one lane is left.
KAPITSA_INLINE float sum_of_lanes(Floats x) {
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) x.lane[i] += x.lane[i + half];
  }
  return x.lane[0];
}
KAPITSA_INLINE float max_of_lanes(const Floats& x) {
  float most = x.lane[0];
  for (const float value : x.lane) most = value > most ? value : most;
  return most;
}

// Rounds lanes within [-127, 127] to the nearest whole numbers, ties to even. Returns their sum.
KAPITSA_INLINE int32_t store_codes(int8_t* to, const Floats& x) {
  constexpr float kRounder = 0x1.8p23F;  // leaves the whole number in the low bits
  int32_t sum = 0;
  for (int i = 0; i < kLanes; ++i) {
    to[i] = static_cast<int8_t>(std::bit_cast<uint32_t>(x.lane[i] + kRounder));
    sum += to[i];
  }
  return sum;
}

// The exact integer dot products of one group of activations with the codes of 16 outputs: start,
// then add each part (kernels.h) times its four activations, then finish.
template <int Bits>
struct Dot {
  struct Codes {
    int16_t column[4][kLanes];
  };
  struct Sums {
    int32_t lane[kLanes];
  };

  static KAPITSA_INLINE Sums start(const ActivationGroup& /*group*/) { return {}; }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    uint32_t words[kLanes];
    std::memcpy(words, codes + sizeof words * (part * Bits / 8), sizeof words);
    Codes unpacked;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int column = 0; column < 4; ++column) {
      for (int i = 0; i < kLanes; ++i) {
        const uint32_t byte = words[i] >> (8 * column);
        const auto code =
            static_cast<int>(Bits == 4 ? byte >> (part % 2 * 4) & 15 : (byte ^ 128) & 255);
        unpacked.column[column][i] = static_cast<int16_t>(code - (1 << (Bits - 1)));
      }
    }
    return unpacked;
  }

  static KAPITSA_INLINE Sums add(Sums sums, const Codes& codes, const int8_t* four) {
    for (int column = 0; column < 4; column += 2) {
      for (int i = 0; i < kLanes; ++i) {  // two products always fit 16 bits
        sums.lane[i] += static_cast<int16_t>(codes.column[column][i] * four[column] +
                                             codes.column[column + 1][i] * four[column + 1]);
      }
    }
    return sums;
  }

  static KAPITSA_INLINE Floats finish(const Sums& sums, const ActivationGroup& /*group*/) {
    return each_lane([&](int i) { return static_cast<float>(sums.lane[i]); });
  }
};

}  // namespace kapitsa::cpu::portable
