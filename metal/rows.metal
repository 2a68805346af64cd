// Norms, gates and copies. The grid's y is the row.
#include "metal/common.h"

// A threadgroup for each row. `out` may be `in`.
KERNEL(rms_norm, NormArguments) {
  threadgroup float parts[kSimdgroups];
  device const float* in = row_of(args.in, group.y);
  const int first = simd * kLanes + lane;
  float squares = 0.0f;
  for (int at = first; at < args.in.width; at += kThreads) squares = fma(in[at], in[at], squares);
  squares = simd_sum(squares);
  if (lane == 0) parts[simd] = squares;
  threadgroup_barrier(mem_flags::mem_threadgroup);

  squares = parts[0];
  for (int other = 1; other < kSimdgroups; ++other) squares += parts[other];
  const float scale = inverse_rms(squares, args.in.width, args.epsilon);
  device float* out = row_of(args.out, group.y);
  for (int at = first; at < args.in.width; at += kThreads) out[at] = in[at] * scale * args.gain[at];
}

KERNEL(scale_rows, ScaleArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.out.width) return;
  device float* out = row_of(args.out, group.y) + at;
  *out = fma(args.factor, row_of(args.in, group.y)[at], args.accumulate != 0 ? *out : 0.0f);
}

KERNEL(swiglu, GateArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.out.width) return;
  row_of(args.out, group.y)[at] =
      silu(row_of(args.gate, group.y)[at]) * row_of(args.in, group.y)[at];
}

KERNEL(sigmoid_gate, GateArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.out.width) return;
  row_of(args.out, group.y)[at] =
      times_sigmoid(row_of(args.in, group.y)[at], row_of(args.gate, group.y)[at]);
}

KERNEL(add_gated, GateArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.out.width) return;
  row_of(args.out, group.y)[at] +=
      times_sigmoid(row_of(args.in, group.y)[at], args.gate.data[group.y]);
}

KERNEL(combine, CombineArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.from.width) return;
  const int row = group.y;
  const float value = row_of(args.from, args.rows != nullptr ? args.rows[row] : row)[at];
  device float* out = row_of(args.to, row) + args.column + at;
  *out = args.how == kCopy ? value : args.how == kAdd ? *out + value : *out * value;
}
