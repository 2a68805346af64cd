// AVX-512 without VNNI, as in Skylake's Xeons. Include simd.h instead of this file.
#pragma once

#include "backend/cpu/simd/x86_512.h"

namespace kapitsa::cpu::avx512bw {

KAPITSA_INLINE __m512i add_pairs(__m512i x) { return _mm512_madd_epi16(x, _mm512_set1_epi16(1)); }

// The arithmetic of avx2.h, in registers of twice the width.
template <int Bits>
struct Dot {
  using Codes = __m512i;
  using Sums = __m512i;

  static KAPITSA_INLINE Sums start(int32_t /*negated_sum*/) { return _mm512_setzero_si512(); }

  static KAPITSA_INLINE Sums start_in_pairs(const int16_t* offsets)
    requires(Bits == 4)
  {
    return broadcast_four(reinterpret_cast<const int8_t*>(offsets));
  }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    return unpack_codes<Bits>(codes, part);
  }

  static KAPITSA_INLINE Sums add(Sums sums, Codes codes, const int8_t* four) {
    __m512i x = broadcast_four(four);
    if (Bits == 8) {
      x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(codes), _mm512_setzero_si512(), x);
      codes = _mm512_abs_epi8(codes);
    }
    const __m512i products = _mm512_maddubs_epi16(codes, x);
    sums =
        Bits <= 4 ? _mm512_add_epi16(sums, products) : _mm512_add_epi32(sums, add_pairs(products));
    asm volatile("" : "+v"(sums));  // or the compiler regroups the running sums, which then spill
    return sums;
  }

  static KAPITSA_INLINE Floats finish(Sums sums, int32_t negated_sum) {
    if (Bits == 8) return {_mm512_cvtepi32_ps(sums)};
    const __m512i offset = _mm512_slli_epi32(_mm512_set1_epi32(negated_sum), Bits - 1);
    return {_mm512_cvtepi32_ps(_mm512_add_epi32(Bits <= 4 ? add_pairs(sums) : sums, offset))};
  }
};

KAPITSA_INLINE __m512i look_up(const int8_t* levels, __m512i codes) {
  return _mm512_shuffle_epi8(broadcast_levels(levels), codes);
}

KAPITSA_INLINE Words add_products(Words sums, Words a, Words b) {
  sums = _mm512_add_epi32(sums, add_pairs(_mm512_maddubs_epi16(a, b)));
  asm volatile("" : "+v"(sums));
  return sums;
}

}  // namespace kapitsa::cpu::avx512bw
