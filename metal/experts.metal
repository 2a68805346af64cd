// Routing. The experts' products are in product.metal, and their sum is in rows.metal.
#include "metal/best.h"

constant constexpr float kSigmoidSumEpsilon = 1e-6f;

inline float expert_weight(constant ExpertArguments& args, float score, float highest) {
  return args.choice_bias != nullptr ? times_sigmoid(1.0f, score) : softmax_weight(score, highest);
}

// Called by all lanes of a simdgroup.
inline void route_row(constant ExpertArguments& args, int row, int lane) {
  device const float* scores = row_of(args.scores, row);
  device Use* uses = args.uses + row * args.used;

  const bool by_sigmoid = args.choice_bias != nullptr;
  device const float* ranked = scores;
  if (by_sigmoid) {
    device float* biased = args.ranked + row * args.scores.width;
    for (int at = lane; at < args.scores.width; at += kLanes) {  // each lane ranks what it wrote
      biased[at] = times_sigmoid(1.0f, scores[at]) + args.choice_bias[at];
    }
    ranked = biased;
  }

  Candidate best;
  clear(best);
  float highest = 0.0f;
  float total = 0.0f;
  for (int place = 0; place < args.used; ++place) {
    find_next(ranked, 0, args.scores.width, place, lane, best);
    // Scores that are not numbers must still name an expert. Their weights spoil the row.
    const int expert = best.token != kNoToken ? best.token : place;
    if (place == 0) highest = scores[expert];
    total += expert_weight(args, scores[expert], highest);
    if (lane == place % kLanes) uses[place].expert = expert;
  }
  if (by_sigmoid) {
    total = args.renormalize != 0 ? total + kSigmoidSumEpsilon : 1.0f;
  } else if (args.renormalize == 0) {
    total = 0.0f;
    for (int at = lane; at < args.scores.width; at += kLanes) {
      total += softmax_weight(scores[at], highest);
    }
    total = simd_sum(total);
  }
  for (int place = lane; place < args.used; place += kLanes) {
    const int expert = uses[place].expert;
    const float weight = expert_weight(args, scores[expert], highest) / total;
    uses[place].weight = args.scales != nullptr ? weight * args.scales[expert] : weight;
  }
}

inline int use_count(constant ExpertArguments& args) { return args.scores.count * args.used; }

// A use counts those that belong before it, so the sort needs no atomics.
inline void place_use(constant ExpertArguments& args, int use) {
  const int expert = args.uses[use].expert;
  int lower = 0;
  int earlier = 0;
  int remaining = 0;
  for (int other = 0; other < use_count(args); ++other) {
    const int theirs = args.uses[other].expert;
    lower += int(theirs < expert);
    earlier += int(theirs == expert && other < use);
    remaining += int(theirs == expert && other >= use);
  }
  args.order[lower + earlier] = use;
  args.uses[use].place = lower + earlier;
  args.uses[use].tile_rows = earlier % kTile == 0 ? min(remaining, int(kTile)) : 0;
}

// And the first use of a tile counts the tiles before it.
inline void list_tile(constant ExpertArguments& args, int use) {
  device const Use& own = args.uses[use];
  if (own.tile_rows == 0) return;
  int index = 0;
  for (int other = 0; other < use_count(args); ++other) {
    index += int(args.uses[other].tile_rows > 0 && args.uses[other].place < own.place);
  }
  args.tiles[index].expert = own.expert;
  args.tiles[index].first = own.place;
  args.tiles[index].rows = own.tile_rows;
  if (own.place + own.tile_rows == use_count(args)) *args.tile_count = index + 1;
}

// For a prompt: a simdgroup for each row, and then twice a thread for each use.
KERNEL(route, ExpertArguments) {
  const int row = simd_number(group.x, simd);
  if (row < args.scores.count) route_row(args, row, lane);
}

KERNEL(sort_uses, ExpertArguments) {
  const int use = thread_number(group.x, simd, lane);
  if (use < use_count(args)) place_use(args, use);
}

KERNEL(list_tiles, ExpertArguments) {
  const int use = thread_number(group.x, simd, lane);
  if (use < use_count(args)) list_tile(args, use);
}

// For a few rows, one threadgroup of kMostSimdgroups does all three.
KERNEL(route_and_sort, ExpertArguments) {
  const int threads = kMostSimdgroups * kLanes;
  for (int row = simd; row < args.scores.count; row += kMostSimdgroups) route_row(args, row, lane);
  threadgroup_barrier(mem_flags::mem_device);  // all rows have chosen
  for (int use = simd * kLanes + lane; use < use_count(args); use += threads) place_use(args, use);
  threadgroup_barrier(mem_flags::mem_device);  // all uses have a place
  for (int use = simd * kLanes + lane; use < use_count(args); use += threads) list_tile(args, use);
}
