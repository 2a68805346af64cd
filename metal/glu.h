// The gated activation, which has a kernel of its own and may also end a product.
#pragma once

#include "metal/common.h"

inline float activated(constant Glu& glu, float gate, float up) {
  if (glu.limit > 0.0f) {
    gate = gate > glu.limit ? glu.limit : gate;
    up = up > glu.limit ? glu.limit : up < -glu.limit ? -glu.limit : up;
  }
  const float argument = gate * fma(glu.cubic * gate, gate, glu.slope);
  return times_sigmoid(gate, argument) * (up + glu.shift);
}
