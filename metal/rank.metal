// Each row's highest logits, and the log of its softmax's denominator.
#include "metal/best.h"

// A simdgroup for each slice (x) of each row (y).
KERNEL(rank_slices, RankArguments) {
  const int slice = simd_number(group.x, simd);
  if (slice >= args.slices) return;
  const int index = int(group.y) * args.slices + slice;
  device const float* logits = row_of(args.logits, group.y);
  const int first = slice * args.slice_size;
  const int end = min(first + args.slice_size, args.summed);

  Candidate best;
  clear(best);
  for (int place = 0; place < args.out.count; ++place) {
    find_next(logits, first, min(end, args.choices), place, lane, best);
    if (lane != 0) continue;
    args.candidates[index * args.out.count + place].value = best.value;
    args.candidates[index * args.out.count + place].token = best.token;
  }

  float highest = kLowest;
  for (int at = first + lane; at < end; at += kLanes) highest = max(highest, logits[at]);
  highest = simd_max(highest);
  float total = 0.0f;
  for (int at = first + lane; at < end; at += kLanes) {
    // Zero times a logit that is not finite is not a number, which is how the engine hears of it.
    total += fma(logits[at], 0.0f, softmax_weight(logits[at], highest));
  }
  total = simd_sum(total);
  if (lane != 0) return;
  args.totals[index].highest = highest;
  args.totals[index].total = total;
}

// A simdgroup for each row merges its slices' sorted lists.
KERNEL(merge_ranks, RankArguments) {
  const int row = simd_number(group.x, simd);
  if (row >= args.logits.count) return;
  const int count = args.out.count;
  device const Candidate* candidates = args.candidates + row * args.slices * count;

  int taken[kMostSlices / kLanes] = {};
  for (int place = 0; place < count; ++place) {
    Candidate best;
    clear(best);
    for (int slice = lane; slice < args.slices; slice += kLanes) {
      device const Candidate& next = candidates[slice * count + taken[slice / kLanes]];
      consider(best, next.value, next.token);
    }
    agree(best);
    const int slice = best.token / args.slice_size;
    if (best.token != kNoToken && slice % kLanes == lane) ++taken[slice / kLanes];
    if (lane != 0) continue;
    args.out.tokens[row * args.out.stride + place] = best.token;
    args.out.logits[row * args.out.stride + place] = best.value;
  }

  device const SliceTotal* totals = args.totals + row * args.slices;
  float highest = kLowest;
  for (int at = lane; at < args.slices; at += kLanes) highest = max(highest, totals[at].highest);
  highest = simd_max(highest);
  float total = 0.0f;
  for (int at = lane; at < args.slices; at += kLanes) {
    total = fma(totals[at].total, softmax_weight(totals[at].highest, highest), total);
  }
  total = simd_sum(total);
  if (lane == 0) args.out.log_totals[row * args.out.total_stride] = highest + precise::log(total);
}
