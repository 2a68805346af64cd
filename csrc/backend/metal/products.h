// Weights on the GPU, and the operations that read them.
#pragma once

#include "backend/metal/stream.h"

namespace kapitsa::metal {

// Both planes of the canonical layout, in one buffer.
class MetalMatrix final : public Matrix {
 public:
  MetalMatrix(MatrixShape shape, int parts, Buffer memory)
      : Matrix(shape), parts_(parts), memory_(std::move(memory)) {}

  int part_rows() const { return shape().rows / parts_; }
  shader::Weights view(Stream& stream) const;

 private:
  int parts_;
  Buffer memory_;
};

void embed(Stream& stream, const Matrix& table, std::span<const Token> tokens, Rows out);
void project(Stream& stream, Rows in, std::span<const Projection> projections);
// Part of the operation in progress.
void glu(Stream& stream, const Activation& activation, shader::RowsView gate, shader::RowsView up);
void add_experts(Stream& stream, const Experts& experts, Rows in, Rows scores, Rows out);

}  // namespace kapitsa::metal
