#include "model/quantize.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/check.h"
#include "base/codes.h"
#include "base/half.h"

namespace kapitsa {
namespace {

// Four trial scales run side by side in the vectors that every target has.
using Four = float __attribute__((vector_size(16)));
using Group = std::array<float, kGroup>;

constexpr int kTrialVectors = 2;
using Trials = std::array<Four, kTrialVectors>;

// The magnitudes to which the group's extreme weight is mapped. Codes reach one further below zero
// than above, so that weight is made the negative one. Going past the end clips it a little in
// return for finer steps.
constexpr Trials kQ4Trials = {Four{7.0F, 7.3F, 7.6F, 7.8F}, Four{8.0F, 8.25F, 8.5F, 8.8F}};
constexpr Trials kQ6Trials = {Four{29.0F, 29.6F, 30.2F, 30.7F}, Four{31.2F, 31.6F, 32.0F, 32.5F}};
constexpr Trials kQ8Trials = {Four{121, 122, 123, 124}, Four{125, 126, 127, 128}};

template <typename T>
T nearest_code(T value, float limit) {
  constexpr float kRounder = 0x1.8p23F;
  const T low = T{} - limit;
  const T high = T{} + (limit - 1);
  value = value > low ? value : low;
  value = value < high ? value : high;
  return (value + kRounder) - kRounder;
}

float best_scale(const Group& group, const Trials& trials, float limit) {
  const float extreme = std::ranges::max(group, {}, [](float x) { return std::abs(x); });
  if (std::abs(extreme) < 1e-20F) return 0;
  Trials inverses = {};
  Trials products = {};
  Trials squares = {};
  for (int v = 0; v < kTrialVectors; ++v) inverses[v] = trials[v] / -extreme;
  for (const float weight : group) {
    for (int v = 0; v < kTrialVectors; ++v) {
      const Four codes = nearest_code(inverses[v] * weight, limit);
      products[v] += codes * weight;
      squares[v] += codes * codes;
    }
  }
  // Given its codes, a trial's best scale is products / squares. In doubles, because at 8 bits the
  // energy that it explains differs from the whole by parts in a million.
  double most_explained = -1;
  float scale = 0;
  for (int v = 0; v < kTrialVectors; ++v) {
    for (int lane = 0; lane < 4; ++lane) {
      const double fitted = static_cast<double>(products[v][lane]) / squares[v][lane];
      if (fitted * products[v][lane] > most_explained) {
        most_explained = fitted * products[v][lane];
        scale = static_cast<float>(fitted);
      }
    }
  }
  return scale;
}

}  // namespace

void widen(DType type, const std::byte* from, std::span<float> to) {
  const auto convert = [&](auto to_float) {
    for (size_t i = 0; i < to.size(); ++i) {
      uint16_t bits = 0;
      std::memcpy(&bits, from + i * sizeof bits, sizeof bits);
      to[i] = to_float(bits);
    }
  };
  if (type == DType::kF32) {
    std::memcpy(to.data(), from, to.size_bytes());
  } else if (type == DType::kF16) {
    convert([](uint16_t bits) { return half_to_float(bits); });
  } else {
    convert([](uint16_t bits) { return bfloat_to_float(bits); });
  }
}

bool all_within(std::span<const float> values, float limit) {
  int outside = 0;
  for (const float value : values) outside += std::abs(value) <= limit ? 0 : 1;
  return outside == 0;
}

void read_weights(DType type, const std::byte* from, int row, bool to_quantize,
                  std::span<float> to) {
  widen(type, from, to);
  require(all_within(to, to_quantize ? kHalfMax : std::numeric_limits<float>::max()), "row ", row,
          " holds a value that is not finite, or too large to quantise");
}

void quantize_weights(std::span<const float> row, DType type, std::byte* values,
                      std::byte* scales) {
  const int bits = dtype_bits(type);
  const Trials& trials = bits == 4 ? kQ4Trials : (bits == 6 ? kQ6Trials : kQ8Trials);
  const auto limit = static_cast<float>(1 << (bits - 1));
  for (size_t at = 0; at < row.size(); at += kGroup, scales += sizeof(uint16_t)) {
    Group group = {};
    std::copy_n(&row[at], std::min<size_t>(kGroup, row.size() - at), group.begin());
    const uint16_t scale = float_to_half(best_scale(group, trials, limit));
    std::memcpy(scales, &scale, sizeof scale);

    const float inverse = half_to_float(scale) == 0 ? 0 : 1 / half_to_float(scale);
    std::array<uint8_t, kGroup> codes = {};
    for (int i = 0; i < kGroup; ++i) {
      codes[i] = static_cast<uint8_t>(nearest_code(group[i] * inverse, limit) + limit);
    }
    pack_codes(bits, codes.data(), values);
    values += kGroup * bits / 8;
  }
}

}  // namespace kapitsa
