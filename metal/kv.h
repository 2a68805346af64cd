// The layout of the cache, and what happens to a query or key before attention.
#pragma once

#include "metal/common.h"

// The slot's key, which its value follows. With 8 bits, each 32 codes have a half for their scale,
// and those come last.
inline device half* slot_of(constant AttentionArguments& args, constant Piece& piece, int kv_head,
                            int slot) {
  const int record = (args.layer * args.kv_heads + kv_head) * kBlockSlots + slot % kBlockSlots;
  return piece.blocks[slot / kBlockSlots].halves + int64_t(record) * args.slot_halves;
}

inline int position_of(constant Piece& piece, int row) {
  return piece.history + (piece.tree != nullptr ? piece.tree->depth[row] : row);
}

// Where a tree's row finds a position. Those beyond its own give its own slot, and are masked.
// Without a row, slots are in position order.
inline int slot_on_path(constant Piece& piece, int row, int position) {
  if (position < piece.history || row == kNone) return min(position, piece.slots - 1);
  while (position_of(piece, row) > position) row = piece.tree->parent[row];
  return piece.history + row;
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

// Comparisons, because clamp would turn a NaN into a number and hide the fault.
inline half to_half(float value) {
  const float largest = 65504.0f;
  return half(value > largest ? largest : value < -largest ? -largest : value);
}

// Called by all lanes of a simdgroup, with 32 consecutive values of a slot.
inline void write_value(constant AttentionArguments& args, device half* slot, int at, float value) {
  if (args.in_bytes == 0) {
    slot[at] = to_half(value);
    return;
  }
  const float largest_scale = 515.0f;  // whose largest code still makes a half
  const float least = -max(-simd_max(fabs(value)) / 127.0f, -largest_scale);
  const half scale = half(max(least, 0x1p-24f) + simd_sum(value * 0.0f));  // a NaN stays one
  const float code = -max(-max(rint(value / float(scale)), -127.0f), -127.0f);
  reinterpret_cast<device int8_t*>(slot)[at] = int8_t(code);
  if (at % kLanes == 0) slot[args.padded_size + at / kLanes] = scale;
}

// Called by all lanes of a simdgroup.
inline void write_head(constant AttentionArguments& args, constant Piece& piece, int head, int row,
                       int lane, device half* slot) {
  const int input = piece.input_row + row;
  device const float* key = row_of(args.keys, input) + head * args.size;
  device const float* value = row_of(args.values, input) + head * args.size;
  const float scale =
      inverse_rms(sum_of_squares(key, args.size, lane), args.size, args.key_rotation.epsilon);
  for (int at = lane; at < args.padded_size; at += kLanes) {
    const bool real = at < args.size;
    write_value(args, slot, at, real ? turned(args.key_rotation, input, key, scale, at) : 0.0f);
    write_value(args, slot, args.padded_size + at, real ? value[at] : 0.0f);
  }
}

inline void store_head(constant AttentionArguments& args, constant Piece& piece, int head, int row,
                       int lane) {
  write_head(args, piece, head, row, lane,
             slot_of(args, piece, head, piece.history + piece.first + row));
}

// Where a threadgroup of attention finds a KV head's slots.
struct Slots {
  int kv_head;
  int first_copied;  // from this one on, they are in `copies`
  device half* copies;
};

inline device const half* find_slot(constant AttentionArguments& args, constant Piece& piece,
                                    const thread Slots& slots, int slot) {
  if (piece.chosen != nullptr) return slot_of(args, piece, slots.kv_head, piece.chosen[slot]);
  const int copy = slot - slots.first_copied;
  return copy < 0 ? slot_of(args, piece, slots.kv_head, slot)
                  : slots.copies + copy * args.slot_halves;
}

// Four consecutive numbers of a slot, however it is stored.
inline half4 quad(constant AttentionArguments& /*args*/, threadgroup const half4* slot, int at) {
  return slot[at];
}

inline half4 quad(constant AttentionArguments& /*args*/, device const half4* slot, int at) {
  return slot[at];
}

inline half4 quad(constant AttentionArguments& args, device const char4* slot, int at) {
  device const half* scales = reinterpret_cast<device const half*>(slot) + args.padded_size;
  return half4(float4(slot[at]) * float(scales[at / (kLanes / 4)]));
}
