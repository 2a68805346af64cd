// Routing, and the sum of the experts' outputs. Their products are in product.metal.
#include "metal/best.h"

// A simdgroup for each row.
KERNEL(route, ExpertArguments) {
  const int row = simd_number(group.x, simd);
  if (row >= args.scores.count) return;
  device const float* scores = row_of(args.scores, row);
  device Use* uses = args.uses + row * args.used;

  Candidate best;
  clear(best);
  float highest = 0.0f;
  float total = 0.0f;
  for (int place = 0; place < args.used; ++place) {
    find_next(scores, 0, args.scores.width, place, lane, best);
    // Scores that are not numbers must still name an expert. Their weights spoil the row.
    const int expert = best.token != kNoToken ? best.token : place;
    if (place == 0) highest = scores[expert];
    total += softmax_weight(scores[expert], highest);
    if (lane == place % kLanes) uses[place].expert = expert;
  }
  if (args.renormalize == 0) {
    total = 0.0f;
    for (int at = lane; at < args.scores.width; at += kLanes) {
      total += softmax_weight(scores[at], highest);
    }
    total = simd_sum(total);
  }
  for (int place = lane; place < args.used; place += kLanes) {
    const int expert = uses[place].expert;
    const float weight = softmax_weight(scores[expert], highest) / total;
    uses[place].weight = args.scales != nullptr ? weight * args.scales[expert] : weight;
  }
}

// A simdgroup for each use counts those that belong before it, so the sort needs no atomics.
KERNEL(sort_uses, ExpertArguments) {
  const int use = simd_number(group.x, simd);
  const int uses = args.scores.count * args.used;
  if (use >= uses) return;
  const int expert = args.uses[use].expert;
  int lower = 0;
  int earlier = 0;
  int remaining = 0;
  for (int other = lane; other < uses; other += kLanes) {
    const int theirs = args.uses[other].expert;
    lower += int(theirs < expert);
    earlier += int(theirs == expert && other < use);
    remaining += int(theirs == expert && other >= use);
  }
  lower = simd_sum(lower);
  earlier = simd_sum(earlier);
  remaining = simd_sum(remaining);
  if (lane != 0) return;
  device SortedUse& sorted = args.sorted[lower + earlier];
  sorted.use = use;
  sorted.expert = expert;
  sorted.tile_rows = earlier % kTile == 0 ? min(remaining, int(kTile)) : 0;
}

// Best first.
KERNEL(add_experts, ExpertArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.out.width) return;
  const int row = group.y;
  float sum = row_of(args.out, row)[at];
  for (int use = row * args.used; use < (row + 1) * args.used; ++use) {
    sum = fma(args.uses[use].weight, row_of(args.results, use)[at], sum);
  }
  row_of(args.out, row)[at] = sum;
}
