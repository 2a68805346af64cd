#pragma once

#include <cstddef>
#include <span>

#include "base/dtype.h"

namespace kapitsa {

// Writes one row of finite weights in the canonical q4, q6 or q8 layout. Of several scales it
// keeps, for each group, the one with the least squared error. The result is the same on every
// machine.
void quantize_weights(std::span<const float> row, DType type, std::byte* values, std::byte* scales);

}  // namespace kapitsa
