// NEON with dot products: a vector is four registers. Include simd.h instead of this file.
#pragma once

#include <arm_neon.h>

namespace kapitsa::cpu::KAPITSA_ISA {

inline constexpr int kFloatSums = 5;
inline constexpr int kDotRows = 4;
inline constexpr int kDotVectors = 1;

template <typename Register>
struct Quad {
  Register quarter[4];
};

template <typename Quarter>
KAPITSA_INLINE auto each_quarter(Quarter value_of) {
  return Quad<decltype(value_of(0))>{{value_of(0), value_of(1), value_of(2), value_of(3)}};
}

using Floats = Quad<float32x4_t>;

KAPITSA_INLINE uint16x4_t load_64(const void* from) {
  uint16x4_t bits;
  std::memcpy(&bits, from, sizeof bits);
  return bits;
}

KAPITSA_INLINE Floats splat(float value) {
  return each_quarter([=](int) { return vdupq_n_f32(value); });
}
KAPITSA_INLINE Floats load(const float* from) {
  return each_quarter([=](int q) { return vld1q_f32(from + 4 * q); });
}
KAPITSA_INLINE Floats load(const Half* from) {
  return each_quarter(
      [=](int q) { return vcvt_f32_f16(vreinterpret_f16_u16(load_64(from + 4 * q))); });
}
KAPITSA_INLINE Floats load(const BFloat* from) {
  return each_quarter(
      [=](int q) { return vreinterpretq_f32_u32(vshll_n_u16(load_64(from + 4 * q), 16)); });
}
KAPITSA_INLINE Floats load(const int8_t* from) {
  return each_quarter([=](int q) {
    const int16x8_t eight = vmovl_s8(vld1_s8(from + q / 2 * 8));
    return vcvtq_f32_s32(vmovl_s16(q % 2 == 0 ? vget_low_s16(eight) : vget_high_s16(eight)));
  });
}
KAPITSA_INLINE void store(float* to, Floats x) {
  KAPITSA_UNROLL
  for (int q = 0; q < 4; ++q) vst1q_f32(to + 4 * q, x.quarter[q]);
}
KAPITSA_INLINE void store(Half* to, Floats x) {
  const auto halves = each_quarter([&](int q) { return vcvt_f16_f32(x.quarter[q]); });
  std::memcpy(to, &halves, sizeof halves);
}

KAPITSA_INLINE Floats operator+(Floats a, Floats b) {
  return each_quarter([&](int q) { return vaddq_f32(a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats operator-(Floats a, Floats b) {
  return each_quarter([&](int q) { return vsubq_f32(a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats operator*(Floats a, Floats b) {
  return each_quarter([&](int q) { return vmulq_f32(a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats operator/(Floats a, Floats b) {
  return each_quarter([&](int q) { return vdivq_f32(a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats min(Floats a, Floats b) {
  return each_quarter([&](int q) { return vminq_f32(a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats max(Floats a, Floats b) {
  return each_quarter([&](int q) { return vmaxq_f32(a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return each_quarter([&](int q) { return vfmaq_f32(c.quarter[q], a.quarter[q], b.quarter[q]); });
}
KAPITSA_INLINE Floats low_bits_as_exponent(Floats x) {
  return each_quarter([&](int q) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(x.quarter[q]), 23));
  });
}

template <int Distance>
KAPITSA_INLINE Floats swap_lanes(Floats x) {
  return each_quarter([&](int q) {
    const float32x4_t four = x.quarter[q ^ (Distance / 4)];
    if constexpr (Distance == 1) return vrev64q_f32(four);
    return Distance == 2 ? vextq_f32(four, four, 2) : four;
  });
}

KAPITSA_INLINE float sum_of_lanes(Floats x) {
  const float32x4_t four = (x.quarter[0] + x.quarter[2]) + (x.quarter[1] + x.quarter[3]);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
KAPITSA_INLINE float max_of_lanes(Floats x) {
  return vmaxvq_f32(
      vmaxq_f32(vmaxq_f32(x.quarter[0], x.quarter[1]), vmaxq_f32(x.quarter[2], x.quarter[3])));
}

KAPITSA_INLINE int32_t store_codes(int8_t* to, Floats x) {
  const auto narrow = [&](int q) {
    return vmovn_s16(vcombine_s16(vmovn_s32(vcvtnq_s32_f32(x.quarter[q])),
                                  vmovn_s32(vcvtnq_s32_f32(x.quarter[q + 1]))));
  };
  const int8x16_t bytes = vcombine_s8(narrow(0), narrow(2));
  vst1q_s8(to, bytes);
  return vaddlvq_s8(bytes);
}

template <int Bits>
struct Dot {
  using Codes = Quad<int8x16_t>;
  using Sums = Quad<int32x4_t>;

  static KAPITSA_INLINE Sums start(int32_t negated_sum) {
    return each_quarter(
        [=](int) { return vdupq_n_s32(Bits == 8 ? 0 : negated_sum * (1 << (Bits - 1))); });
  }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    return each_quarter([=](int q) {
      const auto line = [=](int index) {
        return vld1q_u8(reinterpret_cast<const uint8_t*>(codes) + sizeof(Codes) * index + 16 * q);
      };
      if (Bits == 8) return vreinterpretq_s8_u8(line(part));
      if (Bits == 2) {
        const uint8x16_t shifted = line(part / 4) >> (part % 4 * 2);
        return vreinterpretq_s8_u8(part % 4 == 3 ? shifted : vandq_u8(shifted, vdupq_n_u8(3)));
      }
      const uint8x16_t pair = line(part / 2);
      const uint8x16_t low = part % 2 == 0 ? vandq_u8(pair, vdupq_n_u8(15)) : vshrq_n_u8(pair, 4);
      if (Bits == 4) return vreinterpretq_s8_u8(low);
      const int8x16_t shift = vdupq_n_s8(static_cast<int8_t>(4 - part % 4 * 2));
      return vreinterpretq_s8_u8(
          vbslq_u8(vdupq_n_u8(48), vshlq_u8(line(4 + part / 4), shift), low));
    });
  }

  static KAPITSA_INLINE Sums add(Sums sums, Codes codes, const int8_t* four) {
    int32_t word = 0;
    std::memcpy(&word, four, sizeof word);
    const int8x16_t x = vreinterpretq_s8_s32(vdupq_n_s32(word));
    return each_quarter([&](int q) { return vdotq_s32(sums.quarter[q], codes.quarter[q], x); });
  }

  static KAPITSA_INLINE Floats finish(Sums sums, int32_t /*negated_sum*/) {
    return each_quarter([&](int q) { return vcvtq_f32_s32(sums.quarter[q]); });
  }
};

KAPITSA_INLINE Quad<int8x16_t> look_up(const int8_t* levels, Quad<int8x16_t> codes) {
  const int8x16_t table = vld1q_s8(levels);
  return each_quarter(
      [&](int q) { return vqtbl1q_s8(table, vreinterpretq_u8_s8(codes.quarter[q])); });
}

using Words = Quad<int32x4_t>;
inline constexpr int kUnsignedOffset = 0;

KAPITSA_INLINE Words splat_word(int32_t word) {
  return each_quarter([=](int) { return vdupq_n_s32(word); });
}
KAPITSA_INLINE Words load_words(const int8_t* from) {
  return each_quarter([=](int q) { return vreinterpretq_s32_s8(vld1q_s8(from + 16 * q)); });
}
KAPITSA_INLINE Floats to_floats(Words x) {
  return each_quarter([&](int q) { return vcvtq_f32_s32(x.quarter[q]); });
}

KAPITSA_INLINE void store_bytes(int8_t* to, const Floats* x) {
  KAPITSA_UNROLL
  for (int v = 0; v < 4; ++v) store_codes(to + v * kLanes, x[v]);
}

KAPITSA_INLINE Words add_products(Words sums, Words a, Words b) {
  return each_quarter([&](int q) {
    return vdotq_s32(sums.quarter[q], vreinterpretq_s8_s32(a.quarter[q]),
                     vreinterpretq_s8_s32(b.quarter[q]));
  });
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
