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

// Sets the scale that the values share, and returns its inverse.
KAPITSA_INLINE Floats choose_scale(const float* in, int count, ActivationGroup& first) {
  Floats highs = splat(0);
  Floats lows = splat(0);
  for (int at = 0; at < count; at += kGroup) {
    highs = max(highs, max(load(in + at), load(in + at + kLanes)));
    lows = min(lows, min(load(in + at), load(in + at + kLanes)));
  }
  const float largest = max_of_lanes(max(highs, splat(0) - lows));
  first.scale = largest / 127;
  return splat(largest > 1e-30F ? 127 / largest : 0);
}

// These two take whole spans of the weights' scales.
void quantize_groups(const float* in, int width, ActivationGroup* out, int stride) {
  for (; width > 0; width -= kGroup, in += kGroup, out += stride) {
    const Floats inverse = choose_scale(in, kGroup, *out);
    const int32_t low_sum = store_codes(out->codes, load(in) * inverse);
    const int32_t high_sum = store_codes(out->codes + kLanes, load(in + kLanes) * inverse);
    out->total = out->scale * static_cast<float>(low_sum + high_sum);
    out->negated_sums[0] = -low_sum;
    out->negated_sums[1] = -high_sum;
    out->negated_sums[2] = -low_sum - high_sum;
  }
}

void quantize_long_spans(const float* in, int width, ActivationGroup* out, int stride) {
  const Floats rounder = splat(0x1.8p23F);
  for (; width > 0; width -= kLongInputSpan, in += kLongInputSpan) {
    const Floats inverse = choose_scale(in, lesser(width, kLongInputSpan), *out);
    for (int at = 0; at < lesser(width, kLongInputSpan); at += 2 * kGroup, out += 2 * stride) {
      Floats sums = splat(0);
      KAPITSA_UNROLL
      for (int v = 0; v < 4; ++v) {
        const Floats codes = load(in + at + v * kLanes) * inverse + rounder - rounder;
        store_codes(out[v / 2 * stride].codes + v % 2 * kLanes, codes);
        sums = sums + codes;
      }
      store_sums_of_two(*out, sums);
    }
  }
}

}  // namespace

void rotate(const float* in, int width, const Rotation& rotation, float* out) {
  const auto [factors, block] = rotation;
  for (int first = 0; first < width; first += block) {
    for (int at = first; at < first + block; at += kLanes) {
      // The input comes from other cores, and the factors from memory.
      __builtin_prefetch(in + at + kLongestRotation / 2);
      __builtin_prefetch(factors + at + kLongestRotation / 2);
      store(out + at, load(in + at) * load(factors + at));
    }
    hadamard(out + first, block);
  }
}

// The transpose of that, which turns a row of weights into those of the unrotated input.
void rotate_back(float* weights, int width, const Rotation& rotation) {
  for (int at = 0; at < width; at += rotation.block) hadamard(weights + at, rotation.block);
  for (int at = 0; at < width; at += kLanes) {
    store(weights + at, load(weights + at) * load(rotation.factors + at));
  }
}

void quantize_row(const InputRow& row) {
  const auto quantize = row.span == kGroup ? quantize_groups : quantize_long_spans;
  const auto [factors, block] = row.rotation;
  if (factors == nullptr && row.width % row.span == 0)
    return quantize(row.values, row.width, row.out, row.stride);
  alignas(kCacheLine) float piece[kLongestRotation];
  for (int at = 0; at < row.width; at += kLongestRotation) {
    int count = lesser(kLongestRotation, row.width - at);
    if (factors != nullptr) {
      rotate(row.values + at, count, {factors + at, block}, piece);
    } else {
      std::memcpy(piece, row.values + at, count * sizeof(float));
    }
    while (count % row.span != 0) piece[count++] = 0;
    quantize(piece, count, row.out + at / kGroup * row.stride, row.stride);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
