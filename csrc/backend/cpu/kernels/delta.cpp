// The gated delta rule for one value head, token by token.
//
// The columns of a head's state never mix. So the state is kept in strips of 16 columns, and each
// strip goes through the whole tree by itself: a branch point copies a few kilobytes that are
// already in cache, and no row ever has a full state.
#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr float kLengthEpsilon = 1e-6F;  // part of the architecture, not the model's norm epsilon
constexpr int kChains = 4;               // partial sums, to hide the latency of an FMA

// Where one step's values lie in the scratch memory.
struct StepValues {
  float* query;
  float* key;
  float* value;  // and later its output
  float* gates;  // the decay, and then beta
};

StepValues values_of(const DeltaTask& task, int step) {
  const int size = 2 * task.padded_key_size + task.padded_value_size + kLanes;
  float* query = task.step_values + static_cast<ptrdiff_t>(step) * size;
  float* value = query + 2 * task.padded_key_size;
  return {query, query + task.padded_key_size, value, value + task.padded_value_size};
}

// Writes whole vectors, with zeros after the last channel.
void convolve(const DeltaTask& task, const DeltaStep& step, int first, int size, float* out) {
  for (int at = 0; at < size; at += kLanes) {
    Floats sum = splat(0);
    for (int tap = 0; tap < task.shape.taps; ++tap) {
      const float* weights = task.weights.convolution + tap * task.channels + first;
      sum = fma(load(weights + at, size - at), load(step.taps[tap] + first + at, size - at), sum);
    }
    store(out + at, silu(sum));
  }
}

void set_length(float* vector, int size, float length) {
  Floats squares = splat(0);
  for (int at = 0; at < size; at += kLanes) {
    squares = fma(load(vector + at), load(vector + at), squares);
  }
  const Floats scale = splat(length / __builtin_sqrtf(sum_of_lanes(squares) + kLengthEpsilon));
  for (int at = 0; at < size; at += kLanes) store(vector + at, load(vector + at) * scale);
}

void prepare(const DeltaTask& task, int index) {
  const DeltaShape& shape = task.shape;
  const DeltaStep& step = task.steps[index];
  const StepValues values = values_of(task, index);
  const int keys = shape.key_heads * shape.key_size;
  const int key = task.key_head * shape.key_size;
  if (step.out != nullptr) {
    convolve(task, step, key, shape.key_size, values.query);
    set_length(values.query, shape.key_size,
               1 / __builtin_sqrtf(static_cast<float>(shape.key_size)));
  }
  convolve(task, step, keys + key, shape.key_size, values.key);
  set_length(values.key, shape.key_size, 1);
  convolve(task, step, 2 * keys + task.head * shape.value_size, shape.value_size, values.value);

  const float time = step.time[task.head] + task.weights.time_bias[task.head];
  const float softplus = time > 20 ? time : __builtin_log1pf(__builtin_expf(time));
  values.gates[0] = __builtin_expf(task.weights.log_decay[task.head] * softplus);
  values.gates[1] = 1 / (1 + __builtin_expf(-step.strength[task.head]));
}

KAPITSA_INLINE Floats total_of(const Floats (&sums)[kChains]) {
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// to = decay * from + key * (beta * (value - decay * from . key)), and the output is to . query.
template <bool Output>
void advance(const StepValues& values, int column, int size, const float* from, float* to) {
  const Floats decay = splat(values.gates[0]);
  Floats recalled[kChains] = {splat(0), splat(0), splat(0), splat(0)};
  for (int first = 0; first < size; first += kChains) {
    KAPITSA_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const int i = first + chain;
      recalled[chain] = fma(splat(values.key[i]), load(from + i * kLanes), recalled[chain]);
    }
  }
  const Floats change =
      splat(values.gates[1]) * (load(values.value + column) - decay * total_of(recalled));

  Floats read[kChains] = {splat(0), splat(0), splat(0), splat(0)};
  for (int first = 0; first < size; first += kChains) {
    KAPITSA_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const int i = first + chain;
      __builtin_prefetch(from + (size + i) * kLanes);  // the next strip, if this is the state
      const Floats state = fma(splat(values.key[i]), change, decay * load(from + i * kLanes));
      store(to + i * kLanes, state);
      if (Output) read[chain] = fma(splat(values.query[i]), state, read[chain]);
    }
  }
  if (Output) store(values.value + column, total_of(read));
}

void write_output(const DeltaTask& task, int index) {
  const DeltaStep& step = task.steps[index];
  const int size = task.shape.value_size;
  float* out = step.out + task.head * size;
  const float* gate = step.gate + task.head * size;
  rms_norm(values_of(task, index).value, task.weights.gain, task.weights.epsilon, size, out);
  for (int at = 0; at < size; at += kLanes) {
    store(out + at, load(out + at, size - at) * silu(load(gate + at, size - at)), size - at);
  }
}

}  // namespace

void delta_head(const DeltaTask& task) {
  for (int index = 0; index < task.count; ++index) prepare(task, index);

  const int size = task.padded_key_size;
  for (int column = 0; column < task.padded_value_size; column += kLanes) {
    const auto strip = [&](int slot) {
      return slot == kCommitted ? task.state + column * size : task.strips + slot * size * kLanes;
    };
    for (int index = 0; index < task.count; ++index) {
      const DeltaStep& step = task.steps[index];
      const auto run = step.out != nullptr ? advance<true> : advance<false>;
      run(values_of(task, index), column, size, strip(step.from), strip(step.to));
    }
  }

  for (int index = 0; index < task.count; ++index) {
    if (task.steps[index].out != nullptr) write_output(task, index);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
