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
// Neighbouring strips share the loads of the key and the query, which would otherwise set the pace.
template <int Strips, bool Output>
void advance(const StepValues& values, int column, int size, const float* from, float* to,
             bool prefetch) {
  const int strip_size = size * kLanes;
  const float* key = values.key;
  const float* query = values.query;
  const Floats decay = splat(values.gates[0]);
  Floats sums[Strips][kChains];
  Floats change[Strips];
  const auto each_strip = [](auto work) __attribute__((always_inline)) {
    KAPITSA_UNROLL
    for (int strip = 0; strip < Strips; ++strip) work(strip);
  };
  const auto clear = [&](int strip) {
    KAPITSA_UNROLL
    for (Floats& sum : sums[strip]) sum = splat(0);
  };

  each_strip(clear);
  for (int first = 0; first < size; first += kChains) {
    KAPITSA_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const int i = first + chain;
      each_strip([&](int strip) {
        const Floats state = load(from + strip * strip_size + i * kLanes);
        sums[strip][chain] = fma(splat(key[i]), state, sums[strip][chain]);
      });
    }
  }
  each_strip([&](int strip) {
    const Floats value = load(values.value + column + strip * kLanes);
    change[strip] = splat(values.gates[1]) * (value - decay * total_of(sums[strip]));
  });

  each_strip(clear);
  for (int first = 0; first < size; first += kChains) {
    for (int at = 0; prefetch && at < Strips * kChains; ++at) {
      __builtin_prefetch(from + Strips * (strip_size + first * kLanes) + at * kLanes);
    }
    KAPITSA_UNROLL
    for (int chain = 0; chain < kChains; ++chain) {
      const int i = first + chain;
      const Floats own_key = splat(key[i]);
      const Floats own_query = splat(Output ? query[i] : 0);
      Floats state[Strips];
      each_strip([&](int strip) { state[strip] = load(from + strip * strip_size + i * kLanes); });
      each_strip([&](int strip) {
        const Floats next = fma(own_key, change[strip], decay * state[strip]);
        store(to + strip * strip_size + i * kLanes, next);
        if (Output) sums[strip][chain] = fma(own_query, next, sums[strip][chain]);
      });
    }
  }
  if (!Output) return;
  each_strip(
      [&](int strip) { store(values.value + column + strip * kLanes, total_of(sums[strip])); });
}

// Takes the strips from this column on through all steps, so many at a time.
template <int Strips>
void advance_strips(const DeltaTask& task, int column) {
  const int size = task.padded_key_size;
  for (; column + Strips * kLanes <= task.padded_value_size; column += Strips * kLanes) {
    const auto strips = [&](int slot) {
      return slot == kCommitted ? task.state + column * size
                                : task.strips + slot * Strips * size * kLanes;
    };
    for (int index = 0; index < task.count; ++index) {
      const DeltaStep& step = task.steps[index];
      const auto run = step.out != nullptr ? advance<Strips, true> : advance<Strips, false>;
      // The first step reads the sequence's state, and asks for the next strips of it.
      run(values_of(task, index), column, size, strips(step.from), strips(step.to), index == 0);
    }
  }
  if constexpr (Strips > 1) advance_strips<1>(task, column);
}

void write_output(const DeltaTask& task, int index) {
  const DeltaStep& step = task.steps[index];
  const int size = task.shape.value_size;
  float* out = step.out + task.head * size;
  const float* gate = step.gate + task.head * size;
  rms_norm(values_of(task, index).value, task.weights.gain, task.weights.epsilon, size, out);
  for (int at = 0; at < size; at += kLanes) {
    const Floats x = load(gate + at, size - at);
    const Floats factor = times_sigmoid(task.weights.sigmoid_gate ? splat(1) : x, x);
    store(out + at, load(out + at, size - at) * factor, size - at);
  }
}

}  // namespace

void delta_head(const DeltaTask& task) {
  for (int index = 0; index < task.count; ++index) prepare(task, index);
  advance_strips<kFloatSums >= kMostStrips * kChains ? kMostStrips : 1>(task, 0);
  for (int index = 0; index < task.count; ++index) {
    if (task.steps[index].out != nullptr) write_output(task, index);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
