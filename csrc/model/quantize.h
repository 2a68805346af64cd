#pragma once

#include <cstddef>
#include <span>

#include "base/dtype.h"

namespace kapitsa {

// From f32, f16 or bf16.
void widen(DType type, const std::byte* from, std::span<float> to);
bool all_within(std::span<const float> values, float limit);

// Widens the row of this number. Throws unless it is finite and, if it is `to_quantize`, within a
// half's range.
void read_weights(DType type, const std::byte* from, int row, bool to_quantize,
                  std::span<float> to);

// Writes one row of finite weights in the canonical q4, q6 or q8 layout. Of several scales it
// keeps, for each group, the one with the least squared error. The result is the same on every
// machine. At 6 and 8 bits, calibration would gain little over this.
void quantize_weights(std::span<const float> row, DType type, std::byte* values, std::byte* scales);

}  // namespace kapitsa
