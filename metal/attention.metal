// Attention over a history and a tree or chain.
//
// A query is one head of one row. A simdgroup holds a tile of 8 queries that share a KV head, and
// sums up to 128 of their values: a wider head is sliced among 2 or 4 simdgroups. A threadgroup
// takes one split of 256 positions, in steps of 16. Each step has a softmax of its own, which is
// folded into its split's in order, and the splits are then merged in order. Splits and steps lie
// at fixed absolute positions, so a row's sums are those of plain decoding in any tree.
//
// One tile of queries would leave most of the GPU idle. Then each step gets a simdgroup of its own,
// and the merge does the folding, with the same arithmetic.
//
// Where all rows see the same slots, the threadgroup reads a step once for all of its queries. In
// the tree itself each row takes the step alone, with its ancestors gathered into position order.
//
// Heads wider than 256 would fit neither registers nor threadgroup memory in that way. There a
// threadgroup has one tile, and each simdgroup reads and scores only its own slice.
#include "metal/kv.h"
#include "metal/tile.h"

constant constexpr int kStagePadding = 8;  // keeps the positions of a step in different banks

constant constexpr int kSliceChunks = kSliceValues / kLanes;

constexpr bool is_wide(int chunks) { return chunks * kLanes > kWidestStaged; }
constexpr int summed_chunks(int chunks) {
  return chunks < kSliceChunks ? chunks : int(kSliceChunks);
}
constexpr int scored_chunks(int chunks) { return is_wide(chunks) ? int(kSliceChunks) : chunks; }

// Adds a later softmax to one over earlier positions, or over none if its total is 0. Gives the
// weights of their sums, for `folded`.
inline float2 fold(thread float& highest, thread float& total, float later_highest,
                   float later_total) {
  const float both = max(highest, later_highest);
  const float2 weights = float2(softmax_weight(highest, both), softmax_weight(later_highest, both));
  highest = both;
  total = fma(weights.y, later_total, weights.x * total);
  return weights;
}

inline float folded(float2 weights, float earlier, float later) {
  return fma(weights.y, later, weights.x * earlier);
}

// A lane's part of one query: in each chunk of 32 values, the 8 from 4 * tile_column on.
template <int Chunks>
struct Query {
  float2 values[scored_chunks(Chunks)][4];
  float2 sums[summed_chunks(Chunks)][4];
  int first_scored;  // these two are chunks
  int first_summed;
  float highest;
  float total;
  int first_seen;
  int last_seen;
};

template <int Chunks>
INLINE void load_query(constant AttentionArguments& args, constant Piece& piece, int row, int head,
                       int slice, int lane, thread Query<Chunks>& query) {
  const int input = piece.input_row + row;
  device const float* values = row_of(args.queries, input) + head * args.size;
  float squares = 0.0f;
  for (int at = tile_column(lane) / 2; args.rotation.gain != nullptr && at < args.size; at += 4) {
    squares = fma(values[at], values[at], squares);
  }
  const float scale = inverse_rms(tile_row_sum(squares), args.size, args.rotation.epsilon);
  query.first_summed = slice * kSliceChunks;
  query.first_scored = is_wide(Chunks) ? query.first_summed : 0;
  UNROLL for (int chunk = 0; chunk < scored_chunks(Chunks); ++chunk) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const int at = (query.first_scored + chunk) * kLanes + 4 * tile_column(lane) + i;
      query.values[chunk][i % 4][i / 4] =
          at < args.size ? turned(args.rotation, input, values, scale, at) : 0.0f;
      query.sums[chunk % kSliceChunks][i % 4][i / 4] = 0.0f;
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

constant constexpr int kSliceScores = 2 * kLanes;  // pairs, of a step

// Called by the whole threadgroup, whose simdgroups each have the scores of a slice.
INLINE void add_slices(thread float2* scores, int slice, int lane, threadgroup float2* shared) {
  threadgroup_barrier(mem_flags::mem_threadgroup);  // earlier scores are no longer needed
  UNROLL for (int tile = 0; tile < 2; ++tile) {
    shared[slice * kSliceScores + tile * kLanes + lane] = scores[tile];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // every slice is scored
  UNROLL for (int tile = 0; tile < 2; ++tile) {
    threadgroup const float2* slices = shared + tile * kLanes + lane;
    scores[tile] = slices[0];
    UNROLL for (int at = 1; at < kSimdgroups; ++at) scores[tile] += slices[at * kSliceScores];
  }
}

template <int Chunks, typename Quads>
INLINE void score_step(constant AttentionArguments& args, const thread Step<Quads>& step,
                       const thread Query<Chunks>& query, int lane, threadgroup half4* stage,
                       thread float2* scores) {
  UNROLL for (int tile = 0; tile < 2; ++tile) {
    scores[tile] = float2(0.0f);
    UNROLL for (int own = 0; own < scored_chunks(Chunks); ++own) {
      const int chunk = query.first_scored + own;
      if (chunk * kLanes >= args.padded_size) continue;
      const float4 left = float4(quad(args, step.keys[2 * tile], 8 * chunk + tile_row(lane)));
      const float4 right = float4(quad(args, step.keys[2 * tile + 1], 8 * chunk + tile_row(lane)));
      UNROLL for (int i = 0; i < 4; ++i) {
        scores[tile] =
            multiply_tiles(query.values[own][i], float2(left[i], right[i]), scores[tile]);
      }
    }
  }
  if (!is_wide(Chunks)) return;
  add_slices(scores, query.first_scored / kSliceChunks, lane,
             reinterpret_cast<threadgroup float2*>(stage));
}

// A query that is not `included`, or that sees none of the step, keeps every bit.
template <int Chunks, typename Quads>
INLINE void take_step(constant AttentionArguments& args, const thread Step<Quads>& step, int first,
                      bool included, int lane, threadgroup half4* stage,
                      thread Query<Chunks>& query) {
  float2 scores[2];
  score_step(args, step, query, lane, stage, scores);
  float highest = kLowest;
  bool seen[4];
  UNROLL for (int tile = 0; tile < 2; ++tile) {
    scores[tile] *= args.score_scale;
    UNROLL for (int at = 0; at < 2; ++at) {
      const int position = first + key_place(2 * tile + at, lane);
      seen[2 * tile + at] = included && position >= query.first_seen && position <= query.last_seen;
      if (seen[2 * tile + at]) highest = max(highest, scores[tile][at]);
    }
  }

  highest = tile_row_max(highest);
  float total = 0.0f;
  UNROLL for (int at = 0; at < 4; ++at) {
    const float weight = seen[at] ? softmax_weight(scores[at / 2][at % 2], highest) : 0.0f;
    scores[at / 2][at % 2] = weight;
    total += weight;
  }
  total = tile_row_sum(total);
  const float2 weights =
      total != 0.0f ? fold(query.highest, query.total, highest, total) : float2(0.0f);

  UNROLL for (int own = 0; own < summed_chunks(Chunks); ++own) {
    const int chunk = query.first_summed + own;
    if (chunk * kLanes >= args.padded_size) continue;
    const int at = args.padded_size / 4 + 8 * chunk + tile_column(lane);  // values follow keys
    float2 sums[4];
    UNROLL for (int tile = 0; tile < 2; ++tile) {
      const float4 left = float4(quad(args, step.values[tile], at));
      const float4 right = float4(quad(args, step.values[tile], at + 1));
      UNROLL for (int i = 0; i < 4; ++i) {
        sums[i] = multiply_tiles(scores[tile], float2(left[i], right[i]),
                                 tile == 0 ? float2(0.0f) : sums[i]);
      }
    }
    UNROLL for (int i = 0; i < 8; ++i) {
      const float sum = folded(weights, query.sums[own][i % 4][i / 4], sums[i % 4][i / 4]);
      if (total != 0.0f) query.sums[own][i % 4][i / 4] = sum;
    }
  }
}

// Called by the whole threadgroup. Slots that were never stored may hold anything, and even a
// weight of zero would not silence a NaN, so the last stored one stands in for them.
template <typename Quads>
INLINE void stage_step(constant AttentionArguments& args, constant Piece& piece,
                       const thread Slots& slots, int first, int simd, int lane,
                       threadgroup half4* stage, thread Step<threadgroup const half4*>& step) {
  const int quads = args.padded_size / 2;
  const int stride = quads + kStagePadding / 4;
  threadgroup_barrier(mem_flags::mem_threadgroup);  // the last step is no longer needed
  for (int place = simd; place < kStep; place += args.simdgroups) {
    const Quads slot =
        reinterpret_cast<Quads>(find_slot(args, piece, slots, min(first + place, piece.slots - 1)));
    for (int at = lane; at < quads; at += kLanes) stage[place * stride + at] = quad(args, slot, at);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);  // this one is complete
  UNROLL for (int at = 0; at < 4; ++at) step.keys[at] = stage + key_place(at, lane) * stride;
  UNROLL for (int at = 0; at < 2; ++at) {
    step.values[at] = stage + value_place(at, lane) * stride;
  }
}

template <typename Quads>
INLINE void gather_step(constant AttentionArguments& args, constant Piece& piece,
                        const thread Slots& slots, int row, int first, int lane,
                        thread Step<Quads>& step) {
  UNROLL for (int at = 0; at < 4; ++at) {
    const int slot = slot_on_path(piece, row, first + key_place(at, lane));
    step.keys[at] = reinterpret_cast<Quads>(find_slot(args, piece, slots, slot));
  }
  UNROLL for (int at = 0; at < 2; ++at) {
    const int slot = slot_on_path(piece, row, first + value_place(at, lane));
    step.values[at] = reinterpret_cast<Quads>(find_slot(args, piece, slots, slot));
  }
}

inline device float* partial_of(constant AttentionArguments& args, constant Piece& piece, int row,
                                int head, int place) {
  const int split = piece.first_partial + (row * args.heads + head) * piece.splits;
  return args.partials +
         int64_t(split * args.partials_per_split + place) * (args.size + kPartialExtras);
}

// The softmax's denominator. A sink counts once, however many splits there were.
inline float with_sink(constant AttentionArguments& args, int head, float highest, float total) {
  return args.sinks != nullptr ? total + precise::exp(args.sinks[head] - highest) : total;
}

inline float gated(constant AttentionArguments& args, int row, int column, float value) {
  return args.gate.data != nullptr ? times_sigmoid(value, row_of(args.gate, row)[column]) : value;
}

inline bool needs_merge(constant AttentionArguments& args, constant Piece& piece) {
  return piece.splits * args.partials_per_split > 1;
}

// One split needs no merge: its weight there would be exactly 1.
template <int Chunks>
INLINE void write_query(constant AttentionArguments& args, constant Piece& piece, int row, int head,
                        int place, int lane, const thread Query<Chunks>& query) {
  const bool alone = !needs_merge(args, piece);
  device float* out = alone ? row_of(args.out, piece.input_row + row) + head * args.size
                            : partial_of(args, piece, row, head, place);
  const float total = with_sink(args, head, query.highest, query.total);
  UNROLL for (int own = 0; own < summed_chunks(Chunks); ++own) {
    UNROLL for (int i = 0; i < 8; ++i) {
      const int at = (query.first_summed + own) * kLanes + 4 * tile_column(lane) + i;
      const float sum = query.sums[own][i % 4][i / 4];
      if (at >= args.size) continue;
      out[at] =
          alone ? gated(args, piece.input_row + row, head * args.size + at, sum / total) : sum;
    }
  }
  if (alone || tile_column(lane) != 0 || query.first_summed != 0) return;
  out[args.size] = query.highest;
  out[args.size + 1] = query.total;
}

// Called by the whole threadgroup, which will read `positions` from `from` on. Threadgroups cannot
// wait for one another, so none reads a new slot from the cache. The first one stores them there,
// and each that needs them makes its own copies.
INLINE void store_rows(constant AttentionArguments& args, constant Piece& piece, uint3 group,
                       int from, int positions, int simd, int lane, thread Slots& slots) {
  for (int row = simd; group.x == 0 && group.y == 0 && row < piece.count; row += args.simdgroups) {
    store_head(args, piece, slots.kv_head, row, lane);
  }
  if (from >= piece.slots || from + positions <= piece.history) return;

  const int reader =
      (int(group.z) * kCopyingSplits + int(group.y) % kCopyingSplits) * args.grid_width +
      int(group.x);
  const int halves = args.slot_halves;
  slots.first_copied = piece.history + piece.first;
  slots.copies = args.copies + int64_t(reader) * args.copied_rows * halves;
  for (int row = simd; row < piece.count; row += args.simdgroups) {
    write_head(args, piece, slots.kv_head, row, lane, slots.copies + row * halves);
  }
  threadgroup_barrier(mem_flags::mem_device);  // the copies are complete
}

// The grid is queries (x), splits (y), and the KV heads of each piece (z). With a simdgroup for
// each step there is one tile of queries, and x runs over the steps of a split.
template <int Chunks, typename Quads>
INLINE void attend(constant AttentionArguments& args, uint3 group, int simd, int lane,
                   threadgroup half4* stage) {
  constant Piece& piece = args.pieces[int(group.z) / args.kv_heads];
  const int kv_head = int(group.z) % args.kv_heads;
  const int sharing = args.heads / args.kv_heads;
  const int queries = piece.count * sharing;
  const int split = group.y;
  const bool by_step = args.partials_per_split > 1;
  const int slices = (Chunks + kSliceChunks - 1) / kSliceChunks;
  const int tiles = args.simdgroups / slices;
  const int group_start = by_step ? 0 : int(group.x) * tiles * kTile;
  if (group_start >= queries || split >= piece.splits) return;

  Slots slots = {kv_head, piece.slots, nullptr};
  if (args.keys.data != nullptr) {
    const int positions = by_step ? tiles * kStep : int(kSplitPositions);
    const int from =
        (piece.first_split + split) * kSplitPositions + (by_step ? int(group.x) * positions : 0);
    store_rows(args, piece, group, from, positions, simd, lane, slots);
  }

  const int own_step = by_step ? int(group.x) * tiles + simd / slices : 0;
  const int tile_start = by_step ? 0 : group_start + simd / slices * kTile;
  const bool active = tile_start < queries;  // the other simdgroups only help to read
  const int index = min(tile_start + tile_row(lane), queries - 1);
  const int row = index / sharing;
  const int head = kv_head * sharing + index % sharing;
  Query<Chunks> query;
  if (active) load_query(args, piece, row, head, simd % slices, lane, query);

  const int last_row = (min(group_start + tiles * kTile, queries) - 1) / sharing;
  const int seen =
      args.bidirectional != 0 ? piece.slots : piece.history + piece.first + last_row + 1;
  const int start = (piece.first_split + split) * kSplitPositions + own_step * kStep;
  const int end = min(start + kSplitPositions / args.partials_per_split, seen);
  int first = max(start, piece.first_visible / kStep * kStep);  // earlier blocks may be gone
  // A tree's rows have the history and the anchor in common.
  const bool in_order = piece.tree == nullptr || piece.slots == piece.history + 1;
  const int last_common = in_order ? end : piece.history + 1 - kStep;  // start of such a step
  for (; !is_wide(Chunks) && !by_step && first < end && first <= last_common; first += kStep) {
    Step<threadgroup const half4*> step;
    stage_step<Quads>(args, piece, slots, first, simd, lane, stage, step);
    if (active) take_step(args, step, first, true, lane, stage, query);
  }
  if (!active) return;

  // A common step is taken once, and any other by each row. As two loops, these spill more.
  const int last_in_tile = (min(tile_start + kTile, queries) - 1) / sharing;
  for (; first < end; first += kStep) {
    const bool common = first <= last_common;
    for (int taker = common ? last_in_tile : tile_start / sharing; taker <= last_in_tile; ++taker) {
      if (!common && position_of(piece, piece.first + taker) < first) continue;
      Step<Quads> step;
      gather_step(args, piece, slots, common ? int(kNone) : piece.first + taker, first, lane, step);
      take_step(args, step, first, common || taker == row, lane, stage, query);
    }
  }

  if (tile_start + tile_row(lane) < queries) {
    write_query(args, piece, row, head, split * args.partials_per_split + own_step, lane, query);
  }
}

// In units of 8 bytes: a step's keys and values, or a wide head's scores.
constexpr int stage_size(int size) {
  return is_wide(size / kLanes) ? kSimdgroups * kSliceScores
                                : kStep * (2 * size + kStagePadding) / 4;
}

#define ATTEND(name, size, Quads)                                                            \
  KERNEL(name, AttentionArguments) {                                                         \
    threadgroup half4 stage[stage_size(size)];                                               \
    attend<size / kLanes, Quads>(args, group, simd, lane, stage);                            \
  }                                                                                          \
  static_assert(sizeof(Query<size / kLanes>::values) + sizeof(Query<size / kLanes>::sums) <= \
                    96 * sizeof(float),                                                      \
                "a lane's floats must leave room among 128 registers");

// A thread for each value (x) of each row (y) of each piece (z). It adds the splits in order.
KERNEL(merge_splits, AttentionArguments) {
  constant Piece& piece = args.pieces[group.z];
  const int column = thread_number(group.x, simd, lane);
  const int row = group.y;
  if (column >= args.out.width || row >= piece.count || !needs_merge(args, piece)) return;

  const int head = column / args.size;
  device const float* partial = partial_of(args, piece, row, head, 0);
  float highest = kLowest;
  float total = 0.0f;
  float sum = 0.0f;
  for (int split = 0; split < piece.splits; ++split) {
    float own_highest = kLowest;
    float own_total = 0.0f;
    float own_sum = 0.0f;
    for (int at = 0; at < args.partials_per_split; ++at, partial += args.size + kPartialExtras) {
      if (partial[args.size + 1] == 0.0f) continue;  // only other rows reach these positions
      own_sum = folded(fold(own_highest, own_total, partial[args.size], partial[args.size + 1]),
                       own_sum, partial[column % args.size]);
    }
    if (own_total != 0.0f) sum = folded(fold(highest, total, own_highest, own_total), sum, own_sum);
  }
  row_of(args.out, piece.input_row + row)[column] =
      gated(args, piece.input_row + row, column, sum / with_sink(args, head, highest, total));
}

// The host compiles one of these lines at a time, which it defines as ONLY.
#ifdef ONLY
ONLY
#else
ATTEND(attend_64, 64, device const half4*)
ATTEND(attend_128, 128, device const half4*)
ATTEND(attend_256, 256, device const half4*)
ATTEND(attend_512, 512, device const half4*)
ATTEND(attend_q8_64, 64, device const char4*)
ATTEND(attend_q8_128, 128, device const char4*)
ATTEND(attend_q8_256, 256, device const char4*)
ATTEND(attend_q8_512, 512, device const char4*)
#endif
