// What avx2.h and avxvnni.h have in common: a vector is two registers of 256 bits.
#pragma once

#include <immintrin.h>

namespace kapitsa::cpu::KAPITSA_ISA {

inline constexpr int kFloatSums = 6;
inline constexpr int kDotRows = 5;
inline constexpr int kDotVectors = 1;

struct Floats {
  __m256 low;
  __m256 high;
};

struct Integers {
  __m256i low;
  __m256i high;
};

KAPITSA_INLINE __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
KAPITSA_INLINE void store_128(void* to, __m128i x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), x);
}
KAPITSA_INLINE Integers load_integers(const std::byte* from) {
  const auto* registers = reinterpret_cast<const __m256i*>(from);
  return {_mm256_loadu_si256(registers), _mm256_loadu_si256(registers + 1)};
}
KAPITSA_INLINE __m256 shifted(__m256i x, int bits) {
  return _mm256_castsi256_ps(_mm256_slli_epi32(x, bits));
}

KAPITSA_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
KAPITSA_INLINE Floats load(const float* from) {
  return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}
KAPITSA_INLINE Floats load(const Half* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
KAPITSA_INLINE Floats load(const BFloat* from) {
  return {shifted(_mm256_cvtepu16_epi32(load_128(from)), 16),
          shifted(_mm256_cvtepu16_epi32(load_128(from + 8)), 16)};
}
KAPITSA_INLINE Floats load(const int8_t* from) {
  const auto eight = [](const int8_t* bytes) {
    return _mm256_cvtepi32_ps(
        _mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(bytes))));
  };
  return {eight(from), eight(from + 8)};
}
KAPITSA_INLINE void store(float* to, Floats x) {
  _mm256_storeu_ps(to, x.low);
  _mm256_storeu_ps(to + 8, x.high);
}
KAPITSA_INLINE void store(Half* to, Floats x) {
  store_128(to, _mm256_cvtps_ph(x.low, _MM_FROUND_TO_NEAREST_INT));
  store_128(to + 8, _mm256_cvtps_ph(x.high, _MM_FROUND_TO_NEAREST_INT));
}

KAPITSA_INLINE Floats operator+(Floats a, Floats b) { return {a.low + b.low, a.high + b.high}; }
KAPITSA_INLINE Floats operator-(Floats a, Floats b) { return {a.low - b.low, a.high - b.high}; }
KAPITSA_INLINE Floats operator*(Floats a, Floats b) { return {a.low * b.low, a.high * b.high}; }
KAPITSA_INLINE Floats operator/(Floats a, Floats b) { return {a.low / b.low, a.high / b.high}; }
KAPITSA_INLINE Floats min(Floats a, Floats b) {
  return {_mm256_min_ps(a.low, b.low), _mm256_min_ps(a.high, b.high)};
}
KAPITSA_INLINE Floats max(Floats a, Floats b) {
  return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}
KAPITSA_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
KAPITSA_INLINE Floats low_bits_as_exponent(Floats x) {
  return {shifted(_mm256_castps_si256(x.low), 23), shifted(_mm256_castps_si256(x.high), 23)};
}

template <int Distance>
KAPITSA_INLINE Floats swap_lanes(Floats x) {
  if constexpr (Distance == 8) return {x.high, x.low};
  const auto swapped = [](__m256 eight) {
    if constexpr (Distance == 4) return _mm256_permute2f128_ps(eight, eight, 1);
    return _mm256_permute_ps(eight, Distance == 1 ? 0xB1 : 0x4E);
  };
  return {swapped(x.low), swapped(x.high)};
}

KAPITSA_INLINE float sum_of_lanes(Floats x) {
  const __m256 eight = x.low + x.high;
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
KAPITSA_INLINE float max_of_lanes(Floats x) {
  const __m256 eight = _mm256_max_ps(x.low, x.high);
  const __m128 four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps(eight, 1));
  const __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)));
}

KAPITSA_INLINE int32_t store_codes(int8_t* to, Floats x) {
  const auto narrow = [](__m256 eight) {
    const __m256i whole = _mm256_cvtps_epi32(eight);
    return _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  };
  const __m128i bytes = _mm_packs_epi16(narrow(x.low), narrow(x.high));
  store_128(to, bytes);
  const __m128i sums = _mm_sad_epu8(bytes ^ _mm_set1_epi8(-128), _mm_setzero_si128());
  return static_cast<int32_t>(sums[0] + sums[1]) - 128 * kLanes;
}

using Words = Integers;
inline constexpr int kUnsignedOffset = 128;

KAPITSA_INLINE Words splat_word(int32_t word) {
  return {_mm256_set1_epi32(word), _mm256_set1_epi32(word)};
}
KAPITSA_INLINE Words load_words(const int8_t* from) {
  return load_integers(reinterpret_cast<const std::byte*>(from));
}
KAPITSA_INLINE Floats to_floats(Words x) {
  return {_mm256_cvtepi32_ps(x.low), _mm256_cvtepi32_ps(x.high)};
}

KAPITSA_INLINE void store_bytes(int8_t* to, const Floats* x) {
  const auto narrow = [x](int v) {
    return _mm256_packs_epi32(_mm256_cvtps_epi32(x[v].low), _mm256_cvtps_epi32(x[v].high));
  };
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  KAPITSA_UNROLL
  for (int v = 0; v < 4; v += 2) {
    const __m256i bytes = _mm256_packus_epi16(narrow(v), narrow(v + 1));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + v * kLanes),
                        _mm256_permutevar8x32_epi32(bytes, order));
  }
}

KAPITSA_INLINE __m256i broadcast_four(const int8_t* four) {
  int32_t word = 0;
  std::memcpy(&word, four, sizeof word);
  return _mm256_set1_epi32(word);
}

// Fixes where a value is computed. Left alone, the compiler regroups the running sums and unpacks
// all codes ahead, and both then spill.
KAPITSA_INLINE Integers pinned(Integers x) {
  asm volatile("" : "+x"(x.low), "+x"(x.high));
  return x;
}

// Some bits of each byte, after a shift to the left or, if it is negative, to the right.
KAPITSA_INLINE Integers masked(Integers x, int shift, char mask) {
  const auto apply = [=](__m256i bytes) {
    if (shift > 0) bytes = _mm256_slli_epi16(bytes, shift);
    if (shift < 0) bytes = _mm256_srli_epi16(bytes, -shift);
    return bytes & _mm256_set1_epi8(mask);
  };
  return {apply(x.low), apply(x.high)};
}

// One part of the codes of 16 outputs, as they are stored: signed at 8 bits, and else unsigned.
template <int Bits>
KAPITSA_INLINE Integers unpack_codes(const std::byte* codes, int part) {
  asm volatile("" : "+r"(codes));  // so that tiles do not share unpacked codes through the stack
  const auto line = [codes](int index) { return load_integers(codes + sizeof(Integers) * index); };
  if (Bits == 8) return line(part);
  if (Bits == 2) return pinned(masked(line(part / 4), -2 * (part % 4), 3));
  const Integers low = masked(line(part / 2), -4 * (part % 2), 15);
  if (Bits == 4) return pinned(low);
  const Integers top = masked(line(4 + part / 4), 4 - part % 4 * 2, 48);
  return {low.low | top.low, low.high | top.high};
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
