#include "backend/cpu/draft_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/cpu/for_each_row.h"

namespace kapitsa::cpu {

void DraftOps::convolve_rows(const RowConvolution& convolution, Rows in, Rows out) {
  const int group = convolution.group;
  for_each_row(pool_, in, [&](int row) {
    float* sums = row_of(out, row);
    if (!convolution.accumulate) std::fill_n(sums, out.width, 0.0F);
    const float* dynamic = row_of(convolution.dynamic, row) + convolution.first;
    for (int tap = 0; tap < std::min(convolution.taps, row + 1); ++tap) {
      const float* base = convolution.base + tap * in.width;
      const float* values = row_of(in, row - tap);
      for (int first = 0; first < in.width; first += group, ++dynamic) {
        for (int at = first; at < first + group; ++at)
          sums[at] += (base[at] + *dynamic) * values[at];
      }
    }
  });
}

void DraftOps::attend_densely(Rows in, int heads, const float* bias, Rows out) {
  const int size = out.width / heads;
  const float scale = 1 / std::sqrt(static_cast<float>(size));
  scratch_.reserve(in.count);
  pool_.run(heads * in.count, [&](int task, int thread) {
    const int column = task / in.count * size;
    const int query = task % in.count;
    const std::span<float> scores(scratch_[thread], in.count);
    for (int key = 0; key < in.count; ++key) {
      const float dot =
          kernels_.dot(row_of(in, query) + column, row_of(in, key) + out.width + column, size);
      scores[key] = dot * scale + bias[task * in.count + key];
    }
    const float highest = std::ranges::max(scores);
    for (float& score : scores) score = std::exp(score - highest);
    const float total = std::accumulate(scores.begin(), scores.end(), 0.0F);

    float* sums = row_of(out, query) + column;
    std::fill_n(sums, size, 0.0F);
    for (int key = 0; key < in.count; ++key) {
      kernels_.add_scaled(row_of(in, key) + 2 * out.width + column, scores[key] / total, size,
                          sums);
    }
  });
}

void DraftOps::describe_ranks(const Ranking& ranking, const float* gain, const float* bias,
                              Rows out) {
  for (int row = 0; row < out.count; ++row) {
    const int rank = row % ranking.count;
    const float logprob = ranking.logits[row] - ranking.log_totals[row / ranking.count];
    const std::array<float, kRankFeatures> features = {
        logprob, std::exp(logprob), ranking.logits[row] - ranking.logits[row - rank],
        static_cast<float>(rank) / static_cast<float>(std::max(ranking.count - 1, 1)),
        rank == 0 ? 1.0F : 0.0F};
    const float mean = std::accumulate(features.begin(), features.end(), 0.0F) / kRankFeatures;
    float squares = 0;
    for (const float feature : features) squares += (feature - mean) * (feature - mean);
    const float scale = 1 / std::sqrt(squares / kRankFeatures + kRankEpsilon);
    for (int at = 0; at < kRankFeatures; ++at) {
      row_of(out, row)[at] = (features[at] - mean) * scale * gain[at] + bias[at];
    }
  }
}

}  // namespace kapitsa::cpu
