// Attention over a history and a tree or chain.
//
// A query is one head of one row. A simdgroup holds a tile of 8 queries that share a KV head, and a
// threadgroup up to 8 tiles. It takes one split of 256 positions, in steps of 16, with a running
// softmax. Splits and steps lie at fixed absolute positions, so a row's sums are those of plain
// decoding in any tree.
//
// Where all rows see the same slots, the threadgroup reads a step once for all of its queries. In
// the tree itself each row takes the step alone, with its ancestors gathered into position order.
// A step of heads wider than 256 would not fit threadgroup memory, so each simdgroup reads its own.
#include "metal/kv.h"
#include "metal/tile.h"

constant constexpr int kStep = 2 * kTile;
constant constexpr int kWidestStaged = 256;
constant constexpr int kStagePadding = 8;  // keeps the positions of a step in different banks

// A lane's part of one query: in each chunk of 32 values, the 8 from 4 * tile_column on.
template <int Chunks>
struct Query {
  float2 values[Chunks][4];
  float2 sums[Chunks][4];
  float highest;
  float total;  // over this lane's positions only
  int first_seen;
  int last_seen;
};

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

template <int Chunks>
INLINE void load_query(constant AttentionArguments& args, constant Piece& piece, int row, int head,
                       int lane, thread Query<Chunks>& query) {
  const int input = piece.input_row + row;
  device const float* values = row_of(args.in, input) + head * args.size;
  float squares = 0.0f;
  for (int at = tile_column(lane) / 2; args.rotation.gain != nullptr && at < args.size; at += 4) {
    squares = fma(values[at], values[at], squares);
  }
  const float scale = inverse_rms(tile_row_sum(squares), args.size, args.rotation.epsilon);
  UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const int at = chunk * kLanes + 4 * tile_column(lane) + i;
      query.values[chunk][i % 4][i / 4] =
          at < args.size ? turned(args.rotation, input, values, scale, at) : 0.0f;
      query.sums[chunk][i % 4][i / 4] = 0.0f;
    }
  }
  query.highest = kLowest;
  query.total = 0.0f;

  const int position = position_of(piece, piece.first + row);
  const int reach = args.window > 0 ? args.window - 1 : piece.slots;
  query.first_seen = position - reach;
  query.last_seen = args.bidirectional != 0 ? min(position + reach, piece.slots - 1) : position;
}

// The positions of a step whose keys and values a lane reads: two keys and a value for each tile.
inline int key_place(int index, int lane) {
  return index / 2 * kTile + tile_column(lane) + index % 2;
}
inline int value_place(int tile, int lane) { return tile * kTile + tile_row(lane); }

template <typename Quads>
struct Step {
  Quads keys[4];
  Quads values[2];
};

// A query that is not `included`, or that sees none of the step, keeps every bit.
template <int Chunks, typename Quads>
INLINE void take_step(constant AttentionArguments& args, const thread Step<Quads>& step, int first,
                      bool included, int lane, thread Query<Chunks>& query) {
  float2 scores[2];
  float highest = query.highest;
  bool seen[4];
  UNROLL for (int tile = 0; tile < 2; ++tile) {
    scores[tile] = float2(0.0f);
    UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
      if (chunk * kLanes >= args.padded_size) continue;
      const float4 left = float4(step.keys[2 * tile][8 * chunk + tile_row(lane)]);
      const float4 right = float4(step.keys[2 * tile + 1][8 * chunk + tile_row(lane)]);
      UNROLL for (int i = 0; i < 4; ++i) {
        scores[tile] =
            multiply_tiles(query.values[chunk][i], float2(left[i], right[i]), scores[tile]);
      }
    }
    scores[tile] *= args.score_scale;
    UNROLL for (int at = 0; at < 2; ++at) {
      const int position = first + key_place(2 * tile + at, lane);
      seen[2 * tile + at] = included && position >= query.first_seen && position <= query.last_seen;
      if (seen[2 * tile + at]) highest = max(highest, scores[tile][at]);
    }
  }

  highest = tile_row_max(highest);
  const float shrink = softmax_weight(query.highest, highest);
  query.highest = highest;
  query.total *= shrink;
  UNROLL for (int at = 0; at < 4; ++at) {
    const float weight = seen[at] ? softmax_weight(scores[at / 2][at % 2], highest) : 0.0f;
    scores[at / 2][at % 2] = weight;
    query.total += weight;
  }

  UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
    if (chunk * kLanes >= args.padded_size) continue;
    UNROLL for (int tile = 0; tile < 2; ++tile) {
      const float4 left = float4(step.values[tile][8 * chunk + tile_column(lane)]);
      const float4 right = float4(step.values[tile][8 * chunk + tile_column(lane) + 1]);
      UNROLL for (int i = 0; i < 4; ++i) {
        const float2 before = tile == 0 ? query.sums[chunk][i] * shrink : query.sums[chunk][i];
        const float2 after = multiply_tiles(scores[tile], float2(left[i], right[i]), before);
        if (included) query.sums[chunk][i] = after;
      }
    }
  }
}

// Called by the whole threadgroup. Slots that were never stored may hold anything, and even a
// weight of zero would not silence a NaN, so the last stored one stands in for them.
INLINE void stage_step(constant AttentionArguments& args, constant Piece& piece, int kv_head,
                       int first, int simd, int lane, threadgroup half4* stage,
                       thread Step<threadgroup const half4*>& step) {
  const int quads = args.padded_size / 2;
  const int stride = quads + kStagePadding / 4;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the last step is no longer needed
  for (int place = simd; place < kStep; place += args.simdgroups) {
    device const half4* slot = reinterpret_cast<device const half4*>(
        slot_of(args, piece, kv_head, min(first + place, piece.slots - 1)));
    for (int at = lane; at < quads; at += kLanes) stage[place * stride + at] = slot[at];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // this one is complete
  UNROLL for (int at = 0; at < 4; ++at) step.keys[at] = stage + key_place(at, lane) * stride;
  UNROLL for (int at = 0; at < 2; ++at) {
    step.values[at] = stage + value_place(at, lane) * stride + quads / 2;
  }
}

INLINE void gather_step(constant AttentionArguments& args, constant Piece& piece, int kv_head,
                        int row, int first, int lane, thread Step<device const half4*>& step) {
  UNROLL for (int at = 0; at < 4; ++at) {
    const int slot = slot_on_path(piece, row, first + key_place(at, lane));
    step.keys[at] = reinterpret_cast<device const half4*>(slot_of(args, piece, kv_head, slot));
  }
  UNROLL for (int at = 0; at < 2; ++at) {
    const int slot = slot_on_path(piece, row, first + value_place(at, lane));
    step.values[at] = reinterpret_cast<device const half4*>(slot_of(args, piece, kv_head, slot) +
                                                            args.padded_size);
  }
}

inline device float* partial_of(constant AttentionArguments& args, constant Piece& piece, int row,
                                int head, int split) {
  const int index = piece.first_partial + (row * args.heads + head) * piece.splits + split;
  return args.partials + int64_t(index) * (args.size + kPartialExtras);
}

// The softmax's denominator. A sink counts once, however many splits there were.
inline float with_sink(constant AttentionArguments& args, int head, float highest, float total) {
  return args.sinks != nullptr ? total + precise::exp(args.sinks[head] - highest) : total;
}

// One split needs no merge: its weight there would be exactly 1.
template <int Chunks>
INLINE void write_query(constant AttentionArguments& args, constant Piece& piece, int row, int head,
                        int split, float total, int lane, const thread Query<Chunks>& query) {
  const bool alone = piece.splits == 1;
  device float* out = alone ? row_of(args.out, piece.input_row + row) + head * args.size
                            : partial_of(args, piece, row, head, split);
  if (alone) total = with_sink(args, head, query.highest, total);
  UNROLL for (int chunk = 0; chunk < Chunks; ++chunk) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const int at = chunk * kLanes + 4 * tile_column(lane) + i;
      const float sum = query.sums[chunk][i % 4][i / 4];
      if (at < args.size) out[at] = alone ? sum / total : sum;
    }
  }
  if (alone || tile_column(lane) != 0) return;
  out[args.size] = query.highest;
  out[args.size + 1] = total;
}

// The grid is queries (x), splits (y), and the KV heads of each piece (z).
template <int Chunks>
INLINE void attend(constant AttentionArguments& args, uint3 group, int simd, int lane,
                   threadgroup half4* stage) {
  constant Piece& piece = args.pieces[int(group.z) / args.kv_heads];
  const int kv_head = int(group.z) % args.kv_heads;
  const int sharing = args.heads / args.kv_heads;
  const int queries = piece.count * sharing;
  const int split = group.y;
  const int group_start = int(group.x) * args.simdgroups * kTile;
  if (group_start >= queries || split >= piece.splits) return;

  const int tile_start = group_start + simd * kTile;
  const bool active = tile_start < queries;  // the other simdgroups only help to read
  const int index = min(tile_start + tile_row(lane), queries - 1);
  const int row = index / sharing;
  const int head = kv_head * sharing + index % sharing;
  Query<Chunks> query;
  if (active) load_query(args, piece, row, head, lane, query);

  const int last_row = (min(group_start + args.simdgroups * kTile, queries) - 1) / sharing;
  const int slots =
      args.bidirectional != 0 ? piece.slots : piece.history + piece.first + last_row + 1;
  const int start = (piece.first_split + split) * kSplitPositions;
  const int end = min(start + kSplitPositions, slots);
  int first = max(start, piece.first_visible / kStep * kStep);  // earlier blocks may be gone
  // A tree's rows have the history and the anchor in common.
  const bool in_order = piece.tree == nullptr || piece.slots == piece.history + 1;
  for (; first < end && (in_order || first + kStep <= piece.history + 1); first += kStep) {
    if (Chunks * kLanes <= kWidestStaged) {
      Step<threadgroup const half4*> step;
      stage_step(args, piece, kv_head, first, simd, lane, stage, step);
      if (active) take_step(args, step, first, true, lane, query);
    } else if (active) {
      Step<device const half4*> step;
      gather_step(args, piece, kv_head, kNone, first, lane, step);
      take_step(args, step, first, true, lane, query);
    }
  }
  if (!active) return;

  const int last_in_tile = (min(tile_start + kTile, queries) - 1) / sharing;
  for (; first < end; first += kStep) {
    for (int taker = tile_start / sharing; taker <= last_in_tile; ++taker) {
      if (position_of(piece, piece.first + taker) < first) continue;
      Step<device const half4*> step;
      gather_step(args, piece, kv_head, piece.first + taker, first, lane, step);
      take_step(args, step, first, taker == row, lane, query);
    }
  }

  const float total = tile_row_sum(query.total);
  if (tile_start + tile_row(lane) < queries) {
    write_query(args, piece, row, head, split, total, lane, query);
  }
}

#define ATTEND(size, staged)                                           \
  KERNEL(attend_##size, AttentionArguments) {                          \
    threadgroup half4 stage[kStep * (2 * staged + kStagePadding) / 4]; \
    attend<size / kLanes>(args, group, simd, lane, stage);             \
  }

ATTEND(64, 64)
ATTEND(128, 128)
ATTEND(256, 256)
ATTEND(512, 0)

// A thread for each value (x) of each row (y) of each piece (z). It adds the splits in order.
KERNEL(merge_splits, AttentionArguments) {
  constant Piece& piece = args.pieces[group.z];
  const int column = thread_number(group.x, simd, lane);
  const int row = group.y;
  if (column >= args.out.width || row >= piece.count || piece.splits == 1) return;

  const int stride = args.size + kPartialExtras;
  device const float* partial = partial_of(args, piece, row, column / args.size, 0);
  float highest = kLowest;
  for (int split = 0; split < piece.splits; ++split) {
    highest = max(highest, partial[split * stride + args.size]);
  }
  float sum = 0.0f;
  float total = 0.0f;
  for (int split = 0; split < piece.splits; ++split, partial += stride) {
    if (partial[args.size + 1] == 0.0f) continue;  // only other rows reach this split
    const float weight = softmax_weight(partial[args.size], highest);
    sum = fma(weight, partial[column % args.size], sum);
    total = fma(weight, partial[args.size + 1], total);
  }
  row_of(args.out, piece.input_row + row)[column] =
      sum / with_sink(args, column / args.size, highest, total);
}
