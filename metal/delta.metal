// The gated delta rule over chains and trees, and its commit.
//
// The host lists steps: each sequence's pending path, and then its rows, depth first. All that does
// not depend on the state is prepared for every step at once. Then a simdgroup takes one column of
// a head's state through the steps, in registers. So the state is read once and written once, and a
// replayed step runs the very instructions that it ran as a guess.
#include "metal/common.h"

constant constexpr float kLengthEpsilon = 1e-6f;  // part of the architecture

inline int record_size(constant DeltaArguments& args) {
  return args.channels + 2 * args.value_heads;
}

// A record is a row's channels, then its time steps and then its strengths.
inline float new_input(constant DeltaArguments& args, int row, int at) {
  if (at < args.channels) return row_of(args.mixed, row)[at];
  at -= args.channels;
  return at < args.value_heads ? row_of(args.time, row)[at]
                               : row_of(args.strength, row)[at - args.value_heads];
}

inline float input_of(constant DeltaArguments& args, int index, int at) {
  device const DeltaStep& step = args.steps[index];
  if (step.stashed == 0) return new_input(args, step.row, at);
  return args.segments[step.segment].stash[step.row * record_size(args) + at];
}

// A channel of the step's own input, or of the one `back` places before it on its path.
inline float input_before(constant DeltaArguments& args, int index, int back, int channel) {
  device const float* history = args.segments[args.steps[index].segment].history;
  for (; back > 0; --back) {
    index = args.steps[index].parent;
    if (index == kNone) return history[(args.taps - 1 - back) * args.channels + channel];
  }
  return input_of(args, index, channel);
}

inline float convolved(constant DeltaArguments& args, int index, int channel) {
  float sum = 0.0f;
  for (int tap = 0; tap < args.taps; ++tap) {
    sum = fma(args.convolution[tap * args.channels + channel],
              input_before(args, index, args.taps - 1 - tap, channel), sum);
  }
  return silu(sum);
}

inline device float* prepared_values(constant DeltaArguments& args, int index) {
  return row_of(args.prepared, index) + 2 * args.key_heads * args.padded_key_size;
}

inline device float* prepared_gates(constant DeltaArguments& args, int index) {
  return prepared_values(args, index) + args.value_heads * args.value_size;
}

// A simdgroup for each query, key or value head (x) of each step (y).
KERNEL(delta_prepare, DeltaArguments) {
  const int index = group.y;
  const int vector = simd_number(group.x, simd);
  if (vector < 2 * args.key_heads) {
    device float* out = row_of(args.prepared, index) + vector * args.padded_key_size;
    for (int at = lane; at < args.padded_key_size; at += kLanes) {
      out[at] = at < args.key_size ? convolved(args, index, vector * args.key_size + at) : 0.0f;
    }
    const float length =
        vector < args.key_heads ? 1.0f / precise::sqrt(float(args.key_size)) : 1.0f;
    const float scale =
        length / precise::sqrt(sum_of_squares(out, args.key_size, lane) + kLengthEpsilon);
    for (int at = lane; at < args.key_size; at += kLanes) out[at] *= scale;
    return;
  }

  const int head = vector - 2 * args.key_heads;
  if (head >= args.value_heads) return;
  for (int at = head * args.value_size + lane; at < (head + 1) * args.value_size; at += kLanes) {
    prepared_values(args, index)[at] =
        convolved(args, index, 2 * args.key_heads * args.key_size + at);
  }
  if (lane != 0) return;
  const float time = input_of(args, index, args.channels + head) + args.time_bias[head];
  const float softplus = max(time, 0.0f) + log_one_plus(precise::exp(-fabs(time)));
  device float* gates = prepared_gates(args, index);
  gates[head] = precise::exp(args.log_decay[head] * softplus);
  gates[args.value_heads + head] =
      times_sigmoid(1.0f, input_of(args, index, args.channels + args.value_heads + head));
}

template <int Parts>
INLINE void load_column(device const float* from, int size, int lane, thread float* column) {
  UNROLL for (int part = 0; part < Parts; ++part) {
    column[part] = part * kLanes < size ? from[part * kLanes + lane] : 0.0f;
  }
}

template <int Parts>
INLINE float column_dot(const thread float* a, const thread float* b) {
  float sum = 0.0f;
  UNROLL for (int part = 0; part < Parts; ++part) sum = fma(a[part], b[part], sum);
  return simd_sum(sum);
}

// A simdgroup for each column (x) of each value head (y) of each segment (z).
template <int Parts>
INLINE void advance(constant DeltaArguments& args, uint3 group, int simd, int lane) {
  device const DeltaSegment& segment = args.segments[group.z];
  const int head = group.y;
  if (simd_number(group.x, simd) >= args.value_size || segment.first_step == segment.end) return;
  const int column = head * args.value_size + simd_number(group.x, simd);
  const int size = args.padded_key_size;
  const int key_head =
      args.tiled_heads != 0 ? head % args.key_heads : head / (args.value_heads / args.key_heads);

  device float* stored = segment.state + column * size;
  float state[Parts];
  float saved[kSavedStates][Parts];
  load_column<Parts>(stored, size, lane, state);
  for (int index = segment.first_step; index < segment.end; ++index) {
    device const DeltaStep& step = args.steps[index];
    if (step.restore != kNone) {
      UNROLL for (int part = 0; part < Parts; ++part) state[part] = saved[step.restore][part];
    }
    device const float* query = row_of(args.prepared, index) + key_head * size;
    float vector[Parts];
    load_column<Parts>(query + args.key_heads * size, size, lane, vector);
    const float decay = prepared_gates(args, index)[head];
    const float beta = prepared_gates(args, index)[args.value_heads + head];
    const float change =
        beta * fma(-decay, column_dot<Parts>(vector, state), prepared_values(args, index)[column]);
    UNROLL for (int part = 0; part < Parts; ++part) {
      state[part] = fma(vector[part], change, decay * state[part]);
      if (step.save != kNone) saved[step.save][part] = state[part];
      if (index + 1 == segment.committed_end && part * kLanes < size) {
        stored[part * kLanes + lane] = state[part];
      }
    }
    if (step.stashed != 0) continue;
    load_column<Parts>(query, size, lane, vector);
    const float read = column_dot<Parts>(vector, state);
    if (lane == 0) row_of(args.out, step.row)[column] = read;
  }
}

KERNEL(delta_advance_128, DeltaArguments) { advance<4>(args, group, simd, lane); }
KERNEL(delta_advance_256, DeltaArguments) { advance<8>(args, group, simd, lane); }

// One thread owns a place in the history and in every record. It moves the history first, which may
// come from records that the new rows replace, and oldest first, which may come from a newer tap.
inline void keep_inputs(constant DeltaArguments& args, device const DeltaSegment& segment, int at) {
  if (at >= record_size(args)) return;
  if (at < args.channels && segment.committed_end > segment.first_step) {
    for (int tap = 0; tap + 1 < args.taps; ++tap) {
      segment.history[tap * args.channels + at] =
          input_before(args, segment.committed_end - 1, args.taps - 2 - tap, at);
    }
  }
  for (int row = 0; row < segment.stashed_rows; ++row) {
    segment.stash[(segment.first_stashed + row) * record_size(args) + at] =
        new_input(args, segment.input_row + row, at);
  }
}

// Two independent jobs share a dispatch. Along y come the segments, whose inputs are kept, and then
// the rows, whose heads are normed and gated.
KERNEL(delta_finish, DeltaArguments) {
  if (int(group.y) < args.segment_count) {
    keep_inputs(args, args.segments[group.y], thread_number(group.x, simd, lane));
    return;
  }
  const int row = int(group.y) - args.segment_count;
  const int head = simd_number(group.x, simd);
  if (head >= args.value_heads) return;
  device float* out = row_of(args.out, row) + head * args.value_size;
  device const float* gate = row_of(args.gate, row) + head * args.value_size;
  const float scale =
      inverse_rms(sum_of_squares(out, args.value_size, lane), args.value_size, args.epsilon);
  for (int at = lane; at < args.value_size; at += kLanes) {
    out[at] = out[at] * scale * args.gain[at] *
              times_sigmoid(args.sigmoid_gate != 0 ? 1.0f : gate[at], gate[at]);
  }
}
