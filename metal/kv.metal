// Writing and moving keys and values.
#include "metal/kv.h"

// A simdgroup for each head (x) of each row (y) of each piece (z).
KERNEL(store_kv, AttentionArguments) {
  constant Piece& piece = args.pieces[group.z];
  const int head = simd_number(group.x, simd);
  if (head < args.kv_heads && int(group.y) < piece.count) {
    store_head(args, piece, head, group.y, lane);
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
