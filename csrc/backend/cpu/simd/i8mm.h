// NEON with 8-bit matrix products, which multiply two rows at once. The sums are whole numbers, so
// the results are those of neon.h. Include simd.h instead of this file.
#pragma once

#include "backend/cpu/simd/neon.h"

#define KAPITSA_PAIRS_ROWS

namespace kapitsa::cpu::i8mm {

// Adds eight-column chunks `first` to `last` of a group, for `Pairs` pairs of rows.
template <int Pairs, typename Unpack>
KAPITSA_INLINE void add_row_pairs(Unpack unpack, int first, int last, const ActivationGroup* in,
                                  Quad<int32x4_t> (*sums)[1]) {
  // Each holds two outputs of the first row, and the same two of the second.
  int32x4_t tiles[Pairs][8] = {};
  KAPITSA_UNROLL
  for (int chunk = first; chunk <= last; ++chunk) {
    const int part = chunk % 2 * 4 + chunk / 2;
    const auto left = unpack(part);
    const auto right = unpack(part + 2);
    KAPITSA_UNROLL
    for (int q = 0; q < 4; ++q) {
      const int32x4x2_t outputs =
          vzipq_s32(vreinterpretq_s32_s8(left.quarter[q]), vreinterpretq_s32_s8(right.quarter[q]));
      KAPITSA_UNROLL
      for (int pair = 0; pair < Pairs; ++pair) {
        const int8x16_t rows = vcombine_s8(vld1_s8(in[2 * pair].codes + 8 * chunk),
                                           vld1_s8(in[2 * pair + 1].codes + 8 * chunk));
        int32x4_t* tile = &tiles[pair][2 * q];
        tile[0] = vmmlaq_s32(tile[0], rows, vreinterpretq_s8_s32(outputs.val[0]));
        tile[1] = vmmlaq_s32(tile[1], rows, vreinterpretq_s8_s32(outputs.val[1]));
      }
    }
  }
  KAPITSA_UNROLL
  for (int pair = 0; pair < Pairs; ++pair) {
    KAPITSA_UNROLL
    for (int q = 0; q < 4; ++q) {
      const int32x4_t* tile = &tiles[pair][2 * q];
      sums[2 * pair][0].quarter[q] += vcombine_s32(vget_low_s32(tile[0]), vget_low_s32(tile[1]));
      sums[2 * pair + 1][0].quarter[q] +=
          vcombine_s32(vget_high_s32(tile[0]), vget_high_s32(tile[1]));
    }
  }
}

}  // namespace kapitsa::cpu::i8mm
