// AVX2 with FMA and F16C. Include simd.h instead of this file.
#pragma once

#include "backend/cpu/simd/x86_256.h"

namespace kapitsa::cpu::avx2 {

KAPITSA_INLINE Integers zeros() { return {_mm256_setzero_si256(), _mm256_setzero_si256()}; }

KAPITSA_INLINE __m256i add_pairs(__m256i x) { return _mm256_madd_epi16(x, _mm256_set1_epi16(1)); }

template <int Bits>
struct Dot {
  using Codes = Integers;
  using Sums = Integers;

  static KAPITSA_INLINE Sums start(int32_t /*negated_sum*/) { return zeros(); }

  // Two groups of 4-bit codes still fit 16-bit sums once they are centred, and may wrap meanwhile.
  static KAPITSA_INLINE Sums start_in_pairs(const int16_t* offsets)
    requires(Bits == 4)
  {
    const __m256i both = broadcast_four(reinterpret_cast<const int8_t*>(offsets));
    return {both, both};
  }

  static KAPITSA_INLINE Codes unpack(const std::byte* codes, int part) {
    return unpack_codes<Bits>(codes, part);
  }

  // Sixteen products of a 4-bit code and an activation fit 16 bits, so those sums widen only at the
  // end. Unsigned 8-bit codes would overflow at once, so each one's sign moves to its activation.
  static KAPITSA_INLINE Sums add(Sums sums, Codes codes, const int8_t* four) {
    const __m256i x = broadcast_four(four);
    const auto add_to = [x](__m256i sum, __m256i w) {
      if (Bits <= 4) return _mm256_add_epi16(sum, _mm256_maddubs_epi16(w, x));
      if (Bits == 6) return _mm256_add_epi32(sum, add_pairs(_mm256_maddubs_epi16(w, x)));
      return _mm256_add_epi32(
          sum, add_pairs(_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))));
    };
    return pinned({add_to(sums.low, codes.low), add_to(sums.high, codes.high)});
  }

  static KAPITSA_INLINE Floats finish(Sums sums, int32_t negated_sum) {
    const __m256i offset = _mm256_slli_epi32(_mm256_set1_epi32(negated_sum), Bits - 1);
    const auto centred = [offset](__m256i sum) {
      if (Bits == 8) return _mm256_cvtepi32_ps(sum);
      return _mm256_cvtepi32_ps(_mm256_add_epi32(Bits <= 4 ? add_pairs(sum) : sum, offset));
    };
    return {centred(sums.low), centred(sums.high)};
  }
};

KAPITSA_INLINE Integers look_up(const int8_t* levels, Integers codes) {
  const __m256i table = _mm256_broadcastsi128_si256(load_128(levels));
  return {_mm256_shuffle_epi8(table, codes.low), _mm256_shuffle_epi8(table, codes.high)};
}

KAPITSA_INLINE Words add_products(Words sums, Words a, Words b) {
  return pinned({_mm256_add_epi32(sums.low, add_pairs(_mm256_maddubs_epi16(a.low, b.low))),
                 _mm256_add_epi32(sums.high, add_pairs(_mm256_maddubs_epi16(a.high, b.high)))});
}

}  // namespace kapitsa::cpu::avx2
