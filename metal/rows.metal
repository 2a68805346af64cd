// Norms, gates and copies. The grid's y is the row.
#include "metal/glu.h"
#include "metal/hadamard.h"
#include "metal/norm.h"

inline float stepped(constant RowStep& step, int row, int at, float before) {
  if (step.operation == kAddExperts) {  // best first
    const int used = step.in.count / step.out.count;
    for (int use = row * used; use < (row + 1) * used; ++use) {
      before = fma(step.uses[use].weight, row_of(step.in, use)[at], before);
    }
    return before;
  }
  const float value = row_of(step.in, row)[at];
  if (step.operation == kAddGated) return before + times_sigmoid(value, step.factors[row]);
  return fma(step.number, value, step.operation == kAddScaled ? before : 0.0f);
}

// As Rotation in backend/views.h, or going `back`, with the factors last. A simdgroup takes a
// block, and a lane reads back only what it wrote.
inline void rotate_row(device const float* in, device const float* factors, int block, int width,
                       bool back, device float* out, int simd, int lane) {
  for (int start = simd * block + lane; start < width; start += kSimdgroups * block) {
    for (int at = start; at < start + block; at += kLanes) {
      out[at] = hadamard_of_lanes(back ? in[at] : in[at] * factors[at], lane);
    }
    for (int distance = kLanes; distance < block; distance *= 2) {
      for (int at = start; at < start + block; at += kLanes) {
        if ((at & distance) != 0) continue;
        const float low = out[at];
        const float high = out[at + distance];
        out[at] = low + high;
        out[at + distance] = low - high;
      }
    }
    for (int at = start; back && at < start + block; at += kLanes) out[at] *= factors[at];
  }
}

// A threadgroup takes a row through operations that would each need a dispatch and a barrier.
KERNEL(row_steps, RowArguments) {
  threadgroup float parts[kSimdgroups];
  const int row = group.y;
  for (int index = 0; index < args.count; ++index) {
    if (index > 0) threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);
    constant RowStep& step = args.steps[index];
    device float* out = row_of(step.out, row);
    if (step.operation == kNorm) {
      norm_rows(row_of(step.in, row), step.factors, step.number, 1, step.in.width, out, simd, lane,
                parts);
      continue;
    }
    if (step.operation == kRotate || step.operation == kRotateBack) {
      rotate_row(row_of(step.in, row), step.factors, int(step.number), step.in.width,
                 step.operation == kRotateBack, out, simd, lane);
      continue;
    }
    for (int at = simd * kLanes + lane; at < step.out.width; at += kThreads) {
      out[at] = stepped(step, row, at, out[at]);
    }
  }
}

KERNEL(glu, GluArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.gate.width) return;
  device float* gate = row_of(args.gate, group.y) + at;
  *gate = activated(args.activation, *gate, row_of(args.up, group.y)[at]);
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
  if (at >= args.values.width) return;
  device float* value = row_of(args.values, group.y) + at;
  *value = times_sigmoid(*value, row_of(args.gate, group.y)[at]);
}

KERNEL(combine, CombineArguments) {
  const int at = thread_number(group.x, simd, lane);
  if (at >= args.from.width) return;
  const int row = group.y;
  const float value = row_of(args.from, args.rows != nullptr ? args.rows[row] : row)[at];
  device float* out = row_of(args.to, row) + args.column + at;
  *out = args.how == kCopy ? value : args.how == kAdd ? *out + value : *out * value;
}
