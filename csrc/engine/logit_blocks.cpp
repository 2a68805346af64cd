#include "engine/logit_blocks.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <limits>
#include <numbers>

#include "base/numbers.h"

namespace kapitsa {
namespace {

// Four lanes, which every processor has. No token depends on how these sums round.
constexpr int kFour = 4;
using Four = float __attribute__((vector_size(kFour * sizeof(float))));
using FourWords = uint32_t __attribute__((vector_size(sizeof(Four))));

constexpr float kNoLogit = -std::numeric_limits<float>::infinity();

Four load_four(const float* values) {
  Four four = {};
  std::memcpy(&four, values, sizeof(four));
  return four;
}

Four higher(Four a, Four b) { return a > b ? a : b; }
float sum_of(Four four) { return (four[0] + four[1]) + (four[2] + four[3]); }

// 2^x for x <= 0, within a part in 10,000. Anything below -60 counts as that.
Four power_of_two(Four x) {
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  x = higher(x, Four{} - 60);
  const Four rounded = x + kRounder;
  const Four rest = x - (rounded - kRounder);
  const Four power = ((0.05517167F * rest + 0.24261112F) * rest + 0.69326098F) * rest + 0.99992807F;
  return std::bit_cast<Four>(std::bit_cast<FourWords>(power) +
                             (std::bit_cast<FourWords>(rounded) << 23));
}

}  // namespace

Token LogitBlocks::end_of(int block) const {
  return std::min((block + 1) * kTokens, count_of(logits_));
}

const float* LogitBlocks::values_of(int block) const {
  return block + 1 < blocks() ? &logits_[block * kTokens] : last_block_.data();
}

void LogitBlocks::read(std::span<const float> logits, double temperature) {
  logits_ = logits;
  temperature_ = temperature;
  maxima_.resize(ceil_div(count_of(logits), kTokens));
  last_block_.assign(logits.begin() + (blocks() - 1) * kTokens, logits.end());
  last_block_.resize(kTokens, kNoLogit);
  for (int block = 0; block < blocks(); ++block) {
    const float* values = values_of(block);
    Four most = load_four(values);
    for (int at = kFour; at < kTokens; at += kFour) most = higher(most, load_four(values + at));
    maxima_[block] = std::max({most[0], most[1], most[2], most[3]});
  }
  highest_ = std::ranges::max(maxima_);
}

Token LogitBlocks::best() const {
  const auto block = static_cast<int>(std::ranges::max_element(maxima_) - maxima_.begin());
  const float* values = values_of(block);
  return block * kTokens + static_cast<Token>(std::max_element(values, values + kTokens) - values);
}

float LogitBlocks::score_reached_by(int count) const {
  if (count > blocks()) return kNoLogit;
  std::vector<float> maxima = maxima_;
  std::ranges::nth_element(maxima, maxima.begin() + count - 1, std::greater());
  return score(maxima[count - 1]);
}

double LogitBlocks::estimate_weights() {
  const auto highest = static_cast<float>(highest_);
  const auto scale = static_cast<float>(std::numbers::log2e / temperature_);
  weights_.resize(maxima_.size() * kTokens);
  heaviest_.resize(maxima_.size());
  double total = 0;
  for (int block = 0; block < blocks(); ++block) {
    const float* values = values_of(block);
    float* out = &weights_[block * kTokens];
    Four sum = {};
    for (int at = 0; at < kTokens; at += kFour) {
      const Four weights = power_of_two((load_four(values + at) - highest) * scale);
      std::memcpy(out + at, &weights, sizeof(weights));
      sum += weights;
    }
    total += sum_of(sum);
    heaviest_[block] = power_of_two(Four{(maxima_[block] - highest) * scale})[0];
  }
  return total;
}

double LogitBlocks::weight_above(double least) const {
  const auto floor = static_cast<float>(least);
  double total = 0;
  for (int block = 0; block < blocks(); ++block) {
    if (heaviest_[block] <= floor) continue;
    Four sum = {};
    for (int at = 0; at < kTokens; at += kFour) {
      const Four weights = load_four(&weights_[block * kTokens + at]);
      sum += weights > floor ? weights : Four{};
    }
    total += sum_of(sum);
  }
  return total;
}

}  // namespace kapitsa
