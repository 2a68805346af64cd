// What avx512.h and avx512bw.h have in common: a vector is one register.
#pragma once

// GCC 12 warns of the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace kapitsa::cpu::KAPITSA_ISA {

inline constexpr int kFloatSums = 24;
inline constexpr int kDotRows = 8;
inline constexpr int kDotVectors = 2;

struct Floats {
  __m512 all;
};

KAPITSA_INLINE __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}

KAPITSA_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
KAPITSA_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
KAPITSA_INLINE Floats load(const Half* from) { return {_mm512_cvtph_ps(load_256(from))}; }
KAPITSA_INLINE Floats load(const BFloat* from) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16))};
}
KAPITSA_INLINE Floats load(const int8_t* from) {
  return {_mm512_cvtepi32_ps(
      _mm512_cvtepi8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))))};
}
KAPITSA_INLINE void store(float* to, Floats x) { _mm512_storeu_ps(to, x.all); }
KAPITSA_INLINE void store(Half* to, Floats x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_cvtps_ph(x.all, _MM_FROUND_TO_NEAREST_INT));
}

KAPITSA_INLINE Floats operator+(Floats a, Floats b) { return {a.all + b.all}; }
KAPITSA_INLINE Floats operator-(Floats a, Floats b) { return {a.all - b.all}; }
KAPITSA_INLINE Floats operator*(Floats a, Floats b) { return {a.all * b.all}; }
KAPITSA_INLINE Floats operator/(Floats a, Floats b) { return {a.all / b.all}; }
KAPITSA_INLINE Floats min(Floats a, Floats b) { return {_mm512_min_ps(a.all, b.all)}; }
KAPITSA_INLINE Floats max(Floats a, Floats b) { return {_mm512_max_ps(a.all, b.all)}; }
KAPITSA_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return {_mm512_fmadd_ps(a.all, b.all, c.all)};
}
KAPITSA_INLINE Floats low_bits_as_exponent(Floats x) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(x.all), 23))};
}

template <int Distance>
KAPITSA_INLINE Floats swap_lanes(Floats x) {
  constexpr int kOrder = Distance == 1 || Distance == 4 ? 0xB1 : 0x4E;
  if constexpr (Distance < 4) return {_mm512_permute_ps(x.all, kOrder)};
  return {_mm512_shuffle_f32x4(x.all, x.all, kOrder)};
}

KAPITSA_INLINE float sum_of_lanes(Floats x) {
  const __m256 upper = _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(x.all), 1));
  const __m256 eight = _mm512_castps512_ps256(x.all) + upper;
  const __m128 four = _mm256_castps256_ps128(eight) + _mm256_extractf128_ps(eight, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
}
KAPITSA_INLINE float max_of_lanes(Floats x) { return _mm512_reduce_max_ps(x.all); }

KAPITSA_INLINE int32_t store_codes(int8_t* to, Floats x) {
  const __m512i whole = _mm512_cvtps_epi32(x.all);
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(whole));
  return _mm512_reduce_add_epi32(whole);
}

using Words = __m512i;
inline constexpr int kUnsignedOffset = 128;

KAPITSA_INLINE Words splat_word(int32_t word) { return _mm512_set1_epi32(word); }
KAPITSA_INLINE Words load_words(const int8_t* from) { return _mm512_loadu_si512(from); }
KAPITSA_INLINE Floats to_floats(Words x) { return {_mm512_cvtepi32_ps(x)}; }

KAPITSA_INLINE void store_bytes(int8_t* to, const Floats* x) {
  const auto narrow = [x](int v) {
    return _mm512_packs_epi32(_mm512_cvtps_epi32(x[v].all), _mm512_cvtps_epi32(x[v + 1].all));
  };
  const __m512i order = _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  _mm512_storeu_si512(to,
                      _mm512_permutexvar_epi32(order, _mm512_packus_epi16(narrow(0), narrow(2))));
}

// One part of the codes of 16 outputs, as they are stored: signed at 8 bits, and else unsigned.
template <int Bits>
KAPITSA_INLINE __m512i unpack_codes(const std::byte* codes, int part) {
  const auto line = [codes](int index) {
    return _mm512_loadu_si512(codes + sizeof(__m512i) * index);
  };
  if (Bits == 8) return line(part);
  if (Bits == 2) return _mm512_srli_epi16(line(part / 4), part % 4 * 2) & _mm512_set1_epi8(3);
  const __m512i pair = line(part / 2);
  const __m512i low = (part % 2 == 0 ? pair : _mm512_srli_epi16(pair, 4)) & _mm512_set1_epi8(15);
  if (Bits == 4) return low;
  const int shift = 4 - part % 4 * 2;
  const __m512i tops = line(4 + part / 4);
  const __m512i top = shift < 0 ? _mm512_srli_epi16(tops, 2) : _mm512_slli_epi16(tops, shift);
  return low | (top & _mm512_set1_epi8(48));
}

KAPITSA_INLINE __m512i broadcast_four(const int8_t* four) {
  int32_t word = 0;
  std::memcpy(&word, four, sizeof word);
  return _mm512_set1_epi32(word);
}

KAPITSA_INLINE __m512i broadcast_levels(const int8_t* levels) {
  return _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(levels)));
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
