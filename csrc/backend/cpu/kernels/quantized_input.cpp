// Rotates a product's input, and rounds it to 8 bits.
#include "backend/cpu/kernels/hadamard.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

// A whole number within 16 bits. Unlike a cast, this is defined for a NaN too.
KAPITSA_INLINE int whole(float value) {
  return static_cast<int16_t>(__builtin_bit_cast(uint32_t, value + 0x1.8p23F));
}

// `sums` are those of two groups' codes, lane by lane.
KAPITSA_INLINE void store_sums_of_two(ActivationGroup& first, Floats sums) {
  static constexpr float kFirstPairs[kLanes] = {1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1, 0, 0};
  const auto all = whole(sum_of_lanes(sums));
  const auto some = whole(sum_of_lanes(sums * load(kFirstPairs)));
  first.negated_sums[2] = -all;
  first.pair_offsets[0] = static_cast<int16_t>(-8 * some);
  first.pair_offsets[1] = static_cast<int16_t>(-8 * (all - some));
}

// `Groups` groups that share a scale. Values from `count` on read as zero.
template <int Groups>
KAPITSA_INLINE void quantize_span(const float* in, int count, ActivationGroup* out, int stride) {
  Floats values[2 * Groups];
  Floats magnitudes = splat(0);
  KAPITSA_UNROLL
  for (int v = 0; v < 2 * Groups; ++v) {
    values[v] = count > v * kLanes ? load(in + v * kLanes, count - v * kLanes) : splat(0);
    magnitudes = max(magnitudes, max(values[v], splat(0) - values[v]));
  }
  const float largest = max_of_lanes(magnitudes);
  const Floats inverse = splat(largest > 1e-30F ? 127 / largest : 0);
  out->scale = largest / 127;
  if constexpr (Groups == 2) {
    const Floats rounder = splat(0x1.8p23F);
    Floats sums = splat(0);
    KAPITSA_UNROLL
    for (int v = 0; v < 2 * Groups; ++v) {
      const Floats codes = values[v] * inverse + rounder - rounder;
      store_codes(out[v / 2 * stride].codes + v % 2 * kLanes, codes);
      sums = sums + codes;
    }
    store_sums_of_two(*out, sums);
  } else {
    const int32_t low_sum = store_codes(out->codes, values[0] * inverse);
    const int32_t high_sum = store_codes(out->codes + kLanes, values[1] * inverse);
    out->total = out->scale * static_cast<float>(low_sum + high_sum);
    out->negated_sums[0] = -low_sum;
    out->negated_sums[1] = -high_sum;
    out->negated_sums[2] = -low_sum - high_sum;
  }
}

template <int Groups>
void quantize_spans(const float* in, int width, ActivationGroup* out, int stride) {
  for (int at = 0; at < width; at += Groups * kGroup, out += Groups * stride) {
    quantize_span<Groups>(in + at, width - at, out, stride);
  }
}

}  // namespace

void rotate(const float* in, int width, const Rotation& rotation, float* out) {
  for (int at = 0; at < width; at += kLanes) {
    store(out + at, load(in + at) * load(rotation.factors + at));
  }
  for (int at = 0; at < width; at += rotation.block) hadamard(out + at, rotation.block);
}

void quantize_row(const InputRow& row) {
  const auto quantize = row.span == kGroup ? quantize_spans<1> : quantize_spans<2>;
  const auto [factors, block] = row.rotation;
  if (factors == nullptr) return quantize(row.values, row.width, row.out, row.stride);
  alignas(kCacheLine) float rotated[kLongestRotation];
  for (int at = 0; at < row.width; at += kLongestRotation) {
    const int count = lesser(kLongestRotation, row.width - at);
    rotate(row.values + at, count, {factors + at, block}, rotated);
    quantize(rotated, count, row.out + at / kGroup * row.stride, row.stride);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
