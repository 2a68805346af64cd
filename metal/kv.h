// The layout of the cache, and what happens to a query or key before attention.
#pragma once

#include "metal/common.h"

// The slot's key, which its value follows.
inline device half* slot_of(constant AttentionArguments& args, constant Piece& piece, int kv_head,
                            int slot) {
  const int record = (args.layer * args.kv_heads + kv_head) * kBlockSlots + slot % kBlockSlots;
  return piece.blocks[slot / kBlockSlots].halves + int64_t(record) * 2 * args.padded_size;
}

inline float normed(constant Rotation& rotation, device const float* head, float scale, int at) {
  return rotation.gain != nullptr ? head[at] * scale * rotation.gain[at] : head[at];
}

// One value of a head, after its norm and RoPE. `scale` is the inverse of the head's RMS.
inline float turned(constant Rotation& rotation, int row, device const float* head, float scale,
                    int at) {
  const int pairs = rotation.turns.width / 2;
  const float own = normed(rotation, head, scale, at);
  if (at >= 2 * pairs) return own;
  const int pair = at < pairs ? at : at - pairs;
  const float other =
      at < pairs ? -normed(rotation, head, scale, at + pairs) : normed(rotation, head, scale, pair);
  device const float* turns = row_of(rotation.turns, row);
  return fma(own, turns[pair], other * turns[pairs + pair]);
}
