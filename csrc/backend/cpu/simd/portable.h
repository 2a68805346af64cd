// Plain C++ for any processor, and the definition of what the other instruction sets must do.
// Include simd.h instead of this file.
#pragma once

#include <bit>
#include <cmath>

#include "base/half.h"

// No sums fit in registers here, and a copy for each row count would take minutes to compile.
#define KAPITSA_TILE __attribute__((noinline))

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
KAPITSA_INLINE Floats load(const int8_t* from) {
  return each_lane([=](int i) { return static_cast<float>(from[i]); });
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

// Lane i gets lane i ^ Distance, which is 1, 2, 4 or 8.
template <int Distance>
KAPITSA_INLINE Floats swap_lanes(const Floats& x) {
  return each_lane([&](int i) { return x.lane[i ^ Distance]; });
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

// A 32-bit word in each lane, which holds a sum or four bytes.
struct Words {
  int32_t lane[kLanes];
};

KAPITSA_INLINE Words splat_word(int32_t word) {
  Words x;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (int32_t& lane : x.lane) lane = word;
  return x;
}
KAPITSA_INLINE Words load_words(const int8_t* from) {
  Words x;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::memcpy(x.lane, from, sizeof x.lane);
  return x;
}
KAPITSA_INLINE Floats to_floats(const Words& x) {
  return each_lane([&](int i) { return static_cast<float>(x.lane[i]); });
}

// Rounds four vectors within [0, 127] to bytes, ties to even.
KAPITSA_INLINE void store_bytes(int8_t* to, const Floats* x) {
  for (int v = 0; v < 4; ++v) store_codes(to + v * kLanes, x[v]);
}

// Adds to each lane the products of its four bytes in `a` and `b`. Those of `b` are signed. Those
// of `a` are from 0 to 127, or else signed ones plus kUnsignedOffset, which is 128 where the
// instructions need an unsigned side. The products of each two neighbours must add up in 16 bits.
inline constexpr int kUnsignedOffset = 0;
KAPITSA_INLINE Words add_products(Words sums, const Words& a, const Words& b) {
  for (int shift = 0; shift < 32; shift += 8) {
    for (int i = 0; i < kLanes; ++i) {
      sums.lane[i] +=
          static_cast<int8_t>(a.lane[i] >> shift) * static_cast<int8_t>(b.lane[i] >> shift);
    }
  }
  return sums;
}

// The exact integer dot products of some activations with the centred codes of 16 outputs: start,
// then add each part (kernels.h) times its four activations, then finish. Both ends are given the
// negated sum of those activations. Below 8 bits, a zero in its place leaves the codes uncentred.
template <int Bits>
struct Dot {
  struct Codes {
    int16_t column[4][kLanes];
  };
  struct Sums {
    int32_t lane[kLanes];
  };

  static KAPITSA_INLINE Sums start(int32_t negated_sum) {
    Sums sums = {};
    for (int32_t& sum : sums.lane) sum = Bits == 8 ? 0 : negated_sum * (1 << (Bits - 1));
    return sums;
  }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    constexpr int kLowBits = Bits == 6 ? 4 : Bits;
    constexpr int kSharing = 8 / kLowBits;
    constexpr uint32_t kMask = 0x01010101U * ((1U << kLowBits) - 1);
    uint32_t words[kLanes];
    uint32_t tops[kLanes] = {};
    std::memcpy(words, codes + sizeof words * (part / kSharing), sizeof words);
    if (Bits == 6) std::memcpy(tops, codes + sizeof tops * (4 + part / 4), sizeof tops);
    for (int i = 0; i < kLanes; ++i) {
      const uint32_t top = (tops[i] >> (part % 4 * 2) & 0x03030303U) << 4;
      const uint32_t low = words[i] >> (part % kSharing * kLowBits) & kMask;
      words[i] = Bits == 8 ? low ^ 0x80808080U : low | top;
    }
    Codes unpacked;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    for (int column = 0; column < 4; ++column) {
      for (int i = 0; i < kLanes; ++i) {
        const auto code = static_cast<int>(words[i] >> (8 * column) & 255);
        unpacked.column[column][i] = static_cast<int16_t>(Bits == 8 ? code - 128 : code);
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

  static KAPITSA_INLINE Floats finish(const Sums& sums, int32_t /*negated_sum*/) {
    return each_lane([&](int i) { return static_cast<float>(sums.lane[i]); });
  }
};

// For each 4-bit code, the 8-bit one whose centred value is its entry among 16 levels.
KAPITSA_INLINE Dot<8>::Codes look_up(const int8_t* levels, const Dot<4>::Codes& codes) {
  Dot<8>::Codes found;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  for (int column = 0; column < 4; ++column) {
    for (int i = 0; i < kLanes; ++i) {
      found.column[column][i] = int16_t{levels[codes.column[column][i]]};
    }
  }
  return found;
}

}  // namespace kapitsa::cpu::portable
