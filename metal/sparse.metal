// Sparse attention's indexer: see Indexing in backend/backend.h. It lists the slots that a row has
// chosen, and the usual attention kernels then read through that list.
#include "metal/kv.h"

inline device float* index_key(constant IndexArguments& args, constant Piece& piece, int slot) {
  const int record = args.layer * kBlockSlots + slot % kBlockSlots;
  return reinterpret_cast<device float*>(piece.blocks[slot / kBlockSlots].halves) +
         record * args.padded_size;
}

// Called by all lanes of a simdgroup.
inline void write_turned(constant Rotation& rotation, int row, device const float* head, int size,
                         int lane, device float* out) {
  const float scale = inverse_rms(sum_of_squares(head, size, lane), size, rotation.epsilon);
  for (int at = lane; at < size; at += kLanes) out[at] = turned(rotation, row, head, scale, at);
}

// A simdgroup for each row (x) of each piece (y). Raw keys of this pass come from its input.
KERNEL(store_index, IndexArguments) {
  constant Piece& piece = args.pieces[group.y];
  const int own = simd_number(group.x, simd);
  if (own >= piece.count) return;
  const int row = piece.first + own;
  const int input = piece.input_row + own;
  const int position = position_of(piece, row);
  const int size = args.keys.width;
  device float* stored = index_key(args, piece, piece.history + row);
  if ((position + 1) % args.group_size != 0) {
    for (int at = lane; at < size; at += kLanes) stored[at] = row_of(args.keys, input)[at];
    return;
  }

  device float* mean = row_of(args.turned, input);
  for (int at = lane; at < size; at += kLanes) {
    float sum = 0.0f;
    for (int member = position + 1 - args.group_size; member <= position; ++member) {
      const int slot = slot_on_path(piece, piece.tree != nullptr ? row : int(kNone), member);
      const int fresh = slot - piece.history - piece.first;
      sum += fresh >= 0 ? row_of(args.keys, piece.input_row + fresh)[at]
                        : index_key(args, piece, slot)[at];
    }
    mean[at] = sum / float(args.group_size);
  }
  simdgroup_barrier(mem_flags::mem_device);  // RoPE reads other lanes' values
  write_turned(args.rotation, input, mean, size, lane, stored);
}

// In the rest, a piece is one row.

inline int groups_of(constant IndexArguments& args, constant Piece& piece) {
  return (position_of(piece, piece.first) + 1) / args.group_size;
}

inline int slot_at(constant Piece& piece, int position) {
  return slot_on_path(piece, piece.tree != nullptr ? piece.first : int(kNone), position);
}

// A simdgroup for each head (x) of each piece (y).
KERNEL(turn_index_queries, IndexArguments) {
  const int size = args.keys.width;
  const int first = simd_number(group.x, simd) * size;
  if (first >= args.queries.width) return;
  const int input = args.pieces[group.y].input_row;
  write_turned(args.rotation, input, row_of(args.queries, input) + first, size, lane,
               row_of(args.turned, group.y) + first);
}

// A thread for each group (x) of each piece (y).
KERNEL(score_groups, IndexArguments) {
  constant Piece& piece = args.pieces[group.y];
  const int own = thread_number(group.x, simd, lane);
  if (own >= groups_of(args, piece)) return;
  device const float* key = index_key(args, piece, slot_at(piece, (own + 1) * args.group_size - 1));
  const int size = args.keys.width;
  float score = 0.0f;  // which is never negative or a NaN, so its bits are in its order
  for (int first = 0; first < args.turned.width; first += size) {
    device const float* query = row_of(args.turned, group.y) + first;
    float sum = 0.0f;
    for (int at = 0; at < size; ++at) sum = fma(query[at], key[at], sum);
    if (sum > 0.0f) score += sum;
  }
  row_of(args.scores, group.y)[own] = score;
}

// Called by all lanes of a simdgroup: the sum over the lanes before this one.
inline int sum_before(int count, int lane) {
  float sum = float(count);
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float earlier = simd_shuffle(sum, ushort(max(lane - distance, 0)));
    if (lane >= distance) sum += earlier;
  }
  return int(sum) - count;
}

inline int count_above(device const float* scores, int first, int end, int step, int bits) {
  int count = 0;
  for (int at = first; at < end; at += step) count += as_type<int>(scores[at]) > bits ? 1 : 0;
  return count;
}

// A simdgroup for each piece (x). It finds the lowest score that is chosen, bit by bit. Each lane
// then lists the slots of a run of groups.
KERNEL(choose_groups, IndexArguments) {
  const int index = simd_number(group.x, simd);
  if (index >= args.scores.count) return;
  constant Piece& piece = args.pieces[index];
  device const float* scores = row_of(args.scores, index);
  const int groups = groups_of(args, piece);
  int lowest = 0;
  for (int bit = 1 << 30; bit > 0; bit /= 2) {
    const int reaching = simd_sum(count_above(scores, lane, groups, kLanes, (lowest | bit) - 1));
    if (reaching >= args.groups) lowest |= bit;
  }

  const int run = (groups + kLanes - 1) / kLanes;
  const int first = min(int(lane) * run, groups);
  const int end = min(first + run, groups);
  const int above = count_above(scores, first, end, 1, lowest);
  const int ties_taken = args.groups - simd_sum(above);
  int ties = sum_before(count_above(scores, first, end, 1, lowest - 1) - above, lane);
  int place = (sum_before(above, lane) + min(ties, ties_taken)) * args.group_size;
  device int* chosen = args.chosen + index * (args.groups + 1) * args.group_size;
  for (int at = first; at < end; ++at) {
    const int bits = as_type<int>(scores[at]);
    if (bits < lowest || (bits == lowest && ties++ >= ties_taken)) continue;
    for (int member = 0; member < args.group_size; ++member) {
      chosen[place++] = slot_at(piece, at * args.group_size + member);
    }
  }
  const int unfinished = groups * args.group_size;
  for (int at = lane; unfinished + at <= position_of(piece, piece.first); at += kLanes) {
    chosen[args.groups * args.group_size + at] = slot_at(piece, unfinished + at);
  }
}
