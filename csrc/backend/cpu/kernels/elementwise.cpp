// Norms, RoPE and gates, on one row or head. `out` may be `in`.
#include "backend/cpu/kernels/declarations.h"

namespace kapitsa::cpu::KAPITSA_ISA {

void rms_norm(const float* in, const float* gain, float epsilon, int width, float* out) {
  Floats squares = splat(0);
  for (int at = 0; at < width; at += kLanes) {
    const Floats x = load(in + at, width - at);
    squares = fma(x, x, squares);
  }
  const float mean = sum_of_lanes(squares) / static_cast<float>(width);
  const Floats scale = splat(1 / __builtin_sqrtf(mean + epsilon));
  for (int at = 0; at < width; at += kLanes) {
    const int count = width - at;
    store(out + at, load(in + at, count) * scale * load(gain + at, count), count);
  }
}

void glu(const Activation& activation, float* gate, const float* up, int width) {
  const auto [slope, cubic, limit, shift] = activation;
  for (int at = 0; at < width; at += kLanes) {
    const int count = width - at;
    Floats g = load(gate + at, count);
    Floats u = load(up + at, count);
    if (limit > 0) {
      g = min(g, splat(limit));
      u = clamp(u, -limit, limit);
    }
    const Floats argument = g * fma(splat(cubic) * g, g, splat(slope));
    store(gate + at, times_sigmoid(g, argument) * (u + splat(shift)), count);
  }
}

// tanh(x) is 2 * sigmoid(2 * x) - 1. The last term keeps a NaN, which exp would clamp away.
void soft_cap(float* values, float cap, int width) {
  for (int at = 0; at < width; at += kLanes) {
    const Floats x = load(values + at, width - at);
    const Floats capped = times_sigmoid(splat(2 * cap), x * splat(2 / cap)) - splat(cap);
    store(values + at, fma(x, splat(0), capped), width - at);
  }
}

void sigmoid_gate(float* values, const float* gate, int width) {
  for (int at = 0; at < width; at += kLanes) {
    const int count = width - at;
    store(values + at, times_sigmoid(load(values + at, count), load(gate + at, count)), count);
  }
}

void add_scaled(const float* in, float factor, int width, float* out) {
  for (int at = 0; at < width; at += kLanes) {
    const int count = width - at;
    store(out + at, fma(splat(factor), load(in + at, count), load(out + at, count)), count);
  }
}

float dot(const float* a, const float* b, int width) {
  Floats sum = splat(0);
  for (int at = 0; at < width; at += kLanes) {
    sum = fma(load(a + at, width - at), load(b + at, width - at), sum);
  }
  return sum_of_lanes(sum);
}

void rotate_head(const float* in, int size, const Rotary& rotary, int row, float* out) {
  if (rotary.gain != nullptr) {
    rms_norm(in, rotary.gain, rotary.epsilon, size, out);
    in = out;
  }
  const int pairs = rotary.turns.width / 2;
  const float* turns = rotary.turns.data + static_cast<ptrdiff_t>(row) * rotary.turns.width;
  for (int at = 0; at < pairs; at += kLanes) {
    const int count = pairs - at;
    const Floats cosine = load(turns + at, count);
    const Floats sine = load(turns + pairs + at, count);
    const Floats first = load(in + at, count);
    const Floats second = load(in + pairs + at, count);
    store(out + at, first * cosine - second * sine, count);
    store(out + pairs + at, second * cosine + first * sine, count);
  }
  for (int at = 2 * pairs; at < size; ++at) out[at] = in[at];
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
