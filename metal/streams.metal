// Several residual streams, and the n-gram layer that adds to them: see backend/stream_ops.h. The
// grid's y is the row.
#include "metal/norm.h"

// A threadgroup for each stream (x).
KERNEL(norm_streams, StreamNormArguments) {
  threadgroup float parts[kSimdgroups];
  const int first = int(group.x) * args.hidden;
  norm_rows(row_of(args.state, group.y) + first, args.gain + first, args.epsilon, 1, args.hidden,
            row_of(args.out, group.y) + first, simd, lane, parts);
}

// A thread for each value (x) of the sum.
KERNEL(gated_sum, StreamArguments) {
  const int column = thread_number(group.x, simd, lane);
  if (column >= args.narrow.width) return;
  device const float* values = row_of(args.wide, group.y);
  device const float* gates = row_of(args.gates, group.y);
  float sum = 0.0f;
  for (int at = column; at < args.wide.width; at += args.narrow.width) {
    sum += times_sigmoid(values[at], gates[at]);
  }
  row_of(args.narrow, group.y)[column] = sum;
}

// A thread for each value (x) of the streams.
KERNEL(add_shares, StreamArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.wide.width) return;
  const float share = times_sigmoid(2.0f, row_of(args.gates, group.y)[at / args.narrow.width]);
  device float* value = row_of(args.wide, group.y) + at;
  *value = fma(share, row_of(args.narrow, group.y)[at % args.narrow.width], *value);
}

// A simdgroup for each stream (x). A lane replaces only what it has read itself.
KERNEL(take_values, StreamArguments) {
  const int hidden = args.narrow.width;
  const int first = simd_number(group.x, simd) * hidden;
  if (first >= args.wide.width) return;
  device float* key = row_of(args.wide, group.y) + first;
  device const float* query = row_of(args.gates, group.y) + first;
  float sum = 0.0f;
  for (int at = lane; at < hidden; at += kLanes) sum = fma(key[at], query[at], sum);
  const float agreement = simd_sum(sum) / precise::sqrt(float(hidden));
  const float root = precise::sqrt(max(fabs(agreement), kLeastAgreement));
  const float share = times_sigmoid(1.0f, agreement > 0.0f   ? root
                                          : agreement < 0.0f ? -root
                                                             : agreement);
  for (int at = lane; at < hidden; at += kLanes) key[at] = share * row_of(args.narrow, group.y)[at];
}

// A thread for each value (x) of each copy (y).
KERNEL(copy_rows, CopyArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at < args.width) args.copies[group.y].to[at] = args.copies[group.y].from[at];
}

// A thread for each value (x) of the streams.
KERNEL(add_convolution, TapArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.state.width) return;
  float sum = 0.0f;
  for (int tap = 0; tap < args.taps; ++tap) {
    sum = fma(args.weights[tap * args.state.width + at],
              args.inputs[int(group.y) * args.taps + tap].values[at], sum);
  }
  row_of(args.state, group.y)[at] += silu(sum) + row_of(args.taken, group.y)[at];
}
