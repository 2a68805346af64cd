// The integer inner loop of 8-bit attention.
#pragma once

#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {

// Rows of bytes times a matrix of bytes. The sums are exact, so they do not depend on any order.
//
//   sums[row][column] = start(row) + the sum over i of left[row][i] * right[i / 4][column][i % 4]
//
// The terms may come in two stretches, each with its own operands.
struct ByteProduct {
  struct Stretch {
    const int8_t* left;
    const int8_t* right;
    int steps;  // of four terms
  };

  int rows;
  int vectors;  // of columns
  ptrdiff_t left_stride;
  Stretch stretches[2];
  // As many bytes as the first `right` has, to prefetch meanwhile into the first-level cache and
  // into the second.
  const int8_t* near;
  const int8_t* far;
};

inline constexpr int kTileRows = lesser(kFloatSums, 6);

// `Side` has start(row), add(sums, left, right) and finish(row, vector, sums).
template <int Rows, int Vectors, typename Side>
KAPITSA_TILE void byte_tile(const ByteProduct& job, const Side& side, int first_row,
                            int first_vector, const int8_t*& upcoming, ptrdiff_t share) {
  Words sums[Rows][Vectors];
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[row][v] = side.start(first_row + row);
  }
  const ptrdiff_t to_far = job.far - job.near;
  const ptrdiff_t right_step = job.vectors * kWordsBytes;
  for (const ByteProduct::Stretch& stretch : job.stretches) {
    const int8_t* left = stretch.left + first_row * job.left_stride;
    const int8_t* right = stretch.right + first_vector * kWordsBytes;
    for (int step = 0; step < stretch.steps; ++step, left += 4, right += right_step) {
      Words columns[Vectors];
      KAPITSA_UNROLL
      for (int v = 0; v < Vectors; ++v, upcoming += share) {
        __builtin_prefetch(upcoming);
        if (to_far != 0) __builtin_prefetch(upcoming + to_far, 0, 2);
        columns[v] = load_words(right + v * kWordsBytes);
      }
      KAPITSA_UNROLL
      for (int row = 0; row < Rows; ++row) {
        int32_t four = 0;
        std::memcpy(&four, left + row * job.left_stride, sizeof four);
        const Words terms = splat_word(four);
        KAPITSA_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[row][v] = side.add(sums[row][v], terms, columns[v]);
      }
    }
  }
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      side.finish(first_row + row, first_vector + v, to_floats(sums[row][v]));
    }
  }
}

// `Rows` rows across all vectors, in the widest tiles whose sums fit in registers.
template <int Rows, int Vectors = 4, typename Side>
KAPITSA_INLINE void byte_rows(const ByteProduct& job, const Side& side, int row, int vector,
                              const int8_t*& upcoming, ptrdiff_t share) {
  if constexpr (Rows * Vectors <= kFloatSums) {
    for (; vector + Vectors <= job.vectors; vector += Vectors) {
      byte_tile<Rows, Vectors>(job, side, row, vector, upcoming, share);
    }
  }
  if constexpr (Vectors > 1) byte_rows<Rows, Vectors / 2>(job, side, row, vector, upcoming, share);
}

template <int Rows, typename Side>
void byte_bands(const ByteProduct job, const Side side, int row, const int8_t* upcoming,
                ptrdiff_t share) {
  for (; row + Rows <= job.rows; row += Rows) byte_rows<Rows>(job, side, row, 0, upcoming, share);
  if constexpr (Rows > 1) {
    if (row < job.rows) byte_bands<Rows - 1>(job, side, row, upcoming, share);
  }
}

// Each band of rows asks for its share of what comes next, so that memory never idles.
template <typename Side>
KAPITSA_INLINE void byte_product(const ByteProduct& job, const Side& side) {
  const int bands = (job.rows + kTileRows - 1) / kTileRows;
  byte_bands<kTileRows>(job, side, 0, job.near, (kWordsBytes + bands - 1) / bands);
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
