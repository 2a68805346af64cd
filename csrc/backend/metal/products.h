// Weights on the GPU, and the operations that read them.
#pragma once

#include <array>
#include <string>

#include "backend/metal/stream.h"

namespace kapitsa::metal {

inline constexpr int kWidestRows = 4 * shader::kTile;  // that one product kernel takes

// Both planes of the canonical layout, in one buffer.
class MetalMatrix final : public Matrix {
 public:
  MetalMatrix(MatrixShape shape, int parts, Buffer memory, int thin_rows)
      : Matrix(shape, parts), thin_rows_(thin_rows), memory_(std::move(memory)) {}

  shader::Weights view(Stream& stream) const;

 private:
  int thin_rows_;  // see crossover.h
  Buffer memory_;
};

// The type whose product kernels take this one's weights. Most types have their own.
DType kernel_type(DType type);
using ProductKernels = std::array<std::string, 3>;  // for 8, 16 and 32 rows, with the same bits
const ProductKernels& product_kernels(DType type);

void embed(Stream& stream, const Matrix& table, std::span<const Token> tokens, Rows out);
void project(Stream& stream, Rows in, std::span<const Projection> projections);
// These two return false, having done nothing, unless fusing is possible and worth it. The first
// leaves the normed rows to the caller.
bool norm_and_project(Stream& stream, Rows in, const float* gain, float epsilon,
                      const Projection& projection);
bool project_and_glu(Stream& stream, Rows in, std::span<const Projection, 2> gate_and_up,
                     const Activation& activation);
// Part of the operation in progress.
void glu(Stream& stream, const Activation& activation, shader::RowsView gate, shader::RowsView up);
void add_experts(Stream& stream, const Experts& experts, Rows in, Rows scores, Rows out);

}  // namespace kapitsa::metal
