// Finding the highest values in order, with ties going to the lowest index.
#pragma once

#include "metal/common.h"

// Nothing at or below kLowest is ever chosen, and nor is a NaN.
inline void clear(thread Candidate& best) {
  best.value = kLowest;
  best.token = kNoToken;
}

inline void consider(thread Candidate& best, float value, Token token) {
  if (value > best.value || (value == best.value && token < best.token)) {
    best.value = value;
    best.token = token;
  }
}

// Gives every lane the best of all lanes. As an unsigned number, kNoToken comes last.
inline void agree(thread Candidate& best) {
  const float highest = simd_max(best.value);
  best.token = Token(simd_min(uint(best.value == highest ? best.token : kNoToken)));
  best.value = highest;
}

// Replaces `best` by the one that comes after it among values[first..end), or by the very best if
// this is place 0.
inline void find_next(device const float* values, int first, int end, int place, int lane,
                      thread Candidate& best) {
  const float last_value = best.value;
  const Token last_token = best.token;
  clear(best);
  for (int at = first + lane; at < end; at += kLanes) {
    const float value = values[at];
    if (place == 0 || value < last_value || (value == last_value && at > last_token)) {
      consider(best, value, at);
    }
  }
  agree(best);
}
