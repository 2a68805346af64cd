// The float inner loop of both unquantised products and attention.
#pragma once

#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {

// For each of `steps` values of i in order, with one FMA for each lane:
//
//   sums[row][vector] += left[row][i] * right[i][vector]
//
// Sums go through memory unchanged, so splitting the steps between calls changes no bit.
template <typename Element>
struct MultiplyAdd {
  int rows;
  int vectors;
  int steps;
  const float* left;
  ptrdiff_t left_stride;
  const Element* right;
  ptrdiff_t right_step;    // elements from one i to the next
  ptrdiff_t right_vector;  // and from one vector to the next
  float* sums;
  ptrdiff_t sums_stride;
  bool from_zero;
  const void* upcoming;  // as many bytes as `right` has, to prefetch meanwhile
};

template <int Rows, int Vectors, typename Element>
void multiply_add_tile(const MultiplyAdd<Element>& job, int first_row, int first_vector) {
  constexpr int kStepBytes = Vectors * kLanes * static_cast<int>(sizeof(Element));
  const float* left = job.left + first_row * job.left_stride;
  const Element* right = job.right + first_vector * job.right_vector;
  float* out = job.sums + first_row * job.sums_stride + first_vector * kLanes;
  const char* upcoming =
      static_cast<const char*>(job.upcoming) + sizeof(Element) * kLanes * first_vector * job.steps;

  Floats sums[Rows][Vectors];
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      sums[row][v] = job.from_zero ? splat(0) : load(out + row * job.sums_stride + v * kLanes);
    }
  }
  for (int i = 0; i < job.steps; ++i, right += job.right_step, upcoming += kStepBytes) {
    KAPITSA_UNROLL
    for (int at = 0; at < kStepBytes; at += kCacheLine) __builtin_prefetch(upcoming + at);
    Floats values[Vectors];
    KAPITSA_UNROLL
    for (int v = 0; v < Vectors; ++v) values[v] = load(right + v * job.right_vector);
    KAPITSA_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = splat(left[row * job.left_stride + i]);
      KAPITSA_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[row][v] = fma(factor, values[v], sums[row][v]);
    }
  }
  KAPITSA_UNROLL
  for (int row = 0; row < Rows; ++row) {
    KAPITSA_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out + row * job.sums_stride + v * kLanes, sums[row][v]);
  }
}

// `Rows` rows across all vectors, in the widest tiles whose sums fit in registers.
template <int Rows, int Vectors = 4, typename Element>
void multiply_add_rows(const MultiplyAdd<Element>& job, int first_row, int vector) {
  if constexpr (Rows * Vectors <= kFloatSums) {
    for (; vector + Vectors <= job.vectors; vector += Vectors) {
      multiply_add_tile<Rows, Vectors>(job, first_row, vector);
    }
  }
  if constexpr (Vectors > 1) multiply_add_rows<Rows, Vectors / 2>(job, first_row, vector);
}

template <int Rows = lesser(kFloatSums, 6), typename Element>
void multiply_add(const MultiplyAdd<Element>& job, int row = 0) {
  for (; row + Rows <= job.rows; row += Rows) multiply_add_rows<Rows>(job, row, 0);
  if constexpr (Rows > 1) {
    if (row < job.rows) multiply_add<Rows - 1>(job, row);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
