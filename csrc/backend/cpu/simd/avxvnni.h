// AVX2 with the 256-bit form of VNNI, as in Intel's laptops since 2021. Include simd.h instead of
// this file.
#pragma once

#include "backend/cpu/simd/x86_256.h"

namespace kapitsa::cpu::avxvnni {

// As in avx512.h: the codes are unsigned, and the sums start from the offset that centres them.
template <int Bits>
struct Dot {
  using Codes = Integers;
  using Sums = Integers;

  static KAPITSA_INLINE Sums start(int32_t negated_sum) {
    const __m256i offset = _mm256_slli_epi32(_mm256_set1_epi32(negated_sum), Bits - 1);
    return {offset, offset};
  }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    const Integers stored = unpack_codes<Bits>(codes, part);
    if (Bits < 8) return stored;
    return {stored.low ^ _mm256_set1_epi8(-128), stored.high ^ _mm256_set1_epi8(-128)};
  }

  static KAPITSA_INLINE Sums add(Sums sums, Codes codes, const int8_t* four) {
    const __m256i x = broadcast_four(four);
    return pinned({_mm256_dpbusd_avx_epi32(sums.low, codes.low, x),
                   _mm256_dpbusd_avx_epi32(sums.high, codes.high, x)});
  }

  static KAPITSA_INLINE Floats finish(Sums sums, int32_t /*negated_sum*/) {
    return {_mm256_cvtepi32_ps(sums.low), _mm256_cvtepi32_ps(sums.high)};
  }
};

KAPITSA_INLINE Integers look_up(const int8_t* levels, Integers codes) {
  const __m256i table = _mm256_broadcastsi128_si256(load_128(levels)) ^ _mm256_set1_epi8(-128);
  return {_mm256_shuffle_epi8(table, codes.low), _mm256_shuffle_epi8(table, codes.high)};
}

KAPITSA_INLINE Words add_products(Words sums, Words a, Words b) {
  return pinned({_mm256_dpbusd_avx_epi32(sums.low, a.low, b.low),
                 _mm256_dpbusd_avx_epi32(sums.high, a.high, b.high)});
}

}  // namespace kapitsa::cpu::avxvnni
