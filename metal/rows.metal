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

KERNEL(glu, GluArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.gate.width) return;
  float gate = row_of(args.gate, group.y)[at];
  float up = row_of(args.up, group.y)[at];
  if (args.limit > 0.0f) {
    gate = gate > args.limit ? args.limit : gate;
    up = up > args.limit ? args.limit : up < -args.limit ? -args.limit : up;
  }
  const float argument = gate * fma(args.cubic * gate, gate, args.slope);
  row_of(args.gate, group.y)[at] = times_sigmoid(gate, argument) * (up + args.shift);
}

// tanh(x) is 2 * sigmoid(2 * x) - 1.
KERNEL(soft_cap, CapArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.values.width) return;
  device float* value = row_of(args.values, group.y) + at;
  *value = times_sigmoid(2.0f * args.cap, *value * (2.0f / args.cap)) - args.cap;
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
