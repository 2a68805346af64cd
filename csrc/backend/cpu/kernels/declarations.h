// The kernels of the instruction set being compiled. See Kernels for the arguments.
#pragma once

#include "backend/cpu/simd/simd.h"

namespace kapitsa::cpu::KAPITSA_ISA {

void quantize_row(const InputRow& row);
void rotate(const float* in, int width, const Rotation& rotation, float* out);
void rotate_back(float* weights, int width, const Rotation& rotation);
void quantized_product(const PanelProduct& product);
void float_product(const PanelProduct& product);
void rms_norm(const float* in, const float* gain, float epsilon, int width, float* out);
void glu(const Activation& activation, float* gate, const float* up, int width);
void soft_cap(float* values, float cap, int width);
void sigmoid_gate(float* values, const float* gate, int width);
void add_scaled(const float* in, float factor, int width, float* out);
void rotate_head(const float* in, int size, const Rotary& rotary, int row, float* out);
void store_kv(const KvHead& head, int slot, const float* key, const float* value);
void attend(const AttentionTask& task);
void store_kv_q8(const KvHead& head, int slot, float* key, float* value, int8_t* codes);
void round_query(const Q8Task& task, int query, float* values, float scale);
void attend_split(const Q8Task& task, int split, float* parts);
void fold_part(const float* later, int size, float* part);
void finish_part(const KvHead& head, float* part, const float* sink, float* out);
void delta_head(const DeltaTask& task);
void rank(const float* logits, int width, int choices, const Ranking& out);
float dot(const float* a, const float* b, int width);
void add_gram(const GramTask& task);
void round_strip(const RoundingTask& task);

// In place of minus infinity, so that the difference of two is still a number.
inline constexpr float kLowest = -3e38F;

inline constexpr int kCacheLine = 64;
// Far enough ahead to cover the latency of memory at full bandwidth.
inline constexpr int kPrefetchBytes = 8192;

// Writes some rows' sums for a panel, after the bias, the gate and whatever was there before.
// The gate takes all rows in one call. In the output, each row's arithmetic would wait for the last
// row's store, since rows often lie a multiple of 4 KB apart.
KAPITSA_INLINE void write_sums(const PanelProduct& product, int first_row, int rows,
                               float (*sums)[kPanel]) {
  for (int row = 0; product.bias != nullptr && row < rows; ++row) {
    for (int at = 0; at < product.outputs; at += kLanes) {
      store(sums[row] + at, load(sums[row] + at) + load(product.bias + at, product.outputs - at));
    }
  }
  if (product.activation != nullptr) {
    glu(*product.activation, sums[0], product.up + first_row * kPanel, rows * kPanel);
  }
  for (int row = 0; row < rows; ++row) {
    float* out = product.out + static_cast<ptrdiff_t>(first_row + row) * product.out_stride;
    for (int at = 0; at < product.outputs; at += kLanes) {
      const int count = product.outputs - at;
      const Floats value = load(sums[row] + at);
      store(out + at, product.accumulate ? value + load(out + at, count) : value, count);
    }
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
