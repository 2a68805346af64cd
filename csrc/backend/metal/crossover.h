// Chooses between the two forms of a product, on the device itself.
#pragma once

#include "backend/backend.h"

namespace kapitsa::metal {

// Up to how many rows the scalar form has the tile's bits and is faster; 0 if it has other bits.
// It is found once for each kernel in a process. `gpu` only lends memory. Any thread may call it.
int thin_rows(Backend& gpu, DType type);

}  // namespace kapitsa::metal
