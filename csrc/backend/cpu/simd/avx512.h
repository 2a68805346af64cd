// AVX-512 with VNNI. Include simd.h instead of this file.
#pragma once

#include "backend/cpu/simd/x86_512.h"

namespace kapitsa::cpu::avx512 {

// vpdpbusd multiplies unsigned bytes by signed ones. The codes are the unsigned side, and the sums
// start from the offset that takes their zero point back out.
template <int Bits>
struct Dot {
  using Codes = __m512i;
  using Sums = __m512i;

  static KAPITSA_INLINE Sums start(int32_t negated_sum) {
    return _mm512_slli_epi32(_mm512_set1_epi32(negated_sum), Bits - 1);
  }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    return unpack_codes<Bits>(codes, part) ^ _mm512_set1_epi8(Bits == 8 ? -128 : 0);
  }

  static KAPITSA_INLINE Sums add(Sums sums, Codes codes, const int8_t* four) {
    // With the intrinsic, GCC copies the sums from register to register between the steps.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(broadcast_four(four)));
    return sums;
  }

  static KAPITSA_INLINE Floats finish(Sums sums, int32_t /*negated_sum*/) {
    return {_mm512_cvtepi32_ps(sums)};
  }
};

KAPITSA_INLINE __m512i look_up(const int8_t* levels, __m512i codes) {
  return _mm512_shuffle_epi8(broadcast_levels(levels) ^ _mm512_set1_epi8(-128), codes);
}

KAPITSA_INLINE Words add_products(Words sums, Words a, Words b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

}  // namespace kapitsa::cpu::avx512
