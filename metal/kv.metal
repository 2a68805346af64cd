// Writing and moving keys and values.
#include "metal/kv.h"

// Comparisons, because clamp would turn a NaN into a number and hide the fault.
inline half to_half(float value) {
  const float largest = 65504.0f;
  return half(value > largest ? largest : value < -largest ? -largest : value);
}

// A simdgroup for each head (x) of each row (y) of each piece (z).
KERNEL(store_kv, AttentionArguments) {
  constant Piece& piece = args.pieces[group.z];
  const int head = simd_number(group.x, simd);
  const int row = group.y;
  if (head >= args.kv_heads || row >= piece.count) return;

  const int input = piece.input_row + row;
  device const float* key = row_of(args.in, input) + head * args.size;
  device const float* value = row_of(args.values, input) + head * args.size;
  const float scale =
      inverse_rms(sum_of_squares(key, args.size, lane), args.size, args.rotation.epsilon);
  device half* slot = slot_of(args, piece, head, piece.history + piece.first + row);
  for (int at = lane; at < args.padded_size; at += kLanes) {
    const bool real = at < args.size;
    slot[at] = to_half(real ? turned(args.rotation, input, key, scale, at) : 0.0f);
    slot[args.padded_size + at] = to_half(real ? value[at] : 0.0f);
  }
}

// A move may overwrite an earlier one's source, and threadgroups have no order. So one thread takes
// the same 16 bytes (x) of one layer's head (y) through all the moves.
KERNEL(compact_kv, CompactArguments) {
  const int first = 8 * thread_number(group.x, simd, lane);
  if (first >= args.slot_halves) return;
  const int64_t at = int64_t(group.y) * kBlockSlots * args.slot_halves + first;
  for (int index = 0; index < args.count; ++index) {
    *reinterpret_cast<device uint4*>(args.moves[index].to + at) =
        *reinterpret_cast<device const uint4*>(args.moves[index].from + at);
  }
}
