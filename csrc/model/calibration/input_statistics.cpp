#include "model/calibration/input_statistics.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/native_format.h"

namespace kapitsa::calibration {
namespace {

// Feedback works within blocks of columns, whose cost grows with their length. The residual
// stream's columns are the most correlated, and the feed-forward's inner ones the most numerous.
constexpr int usual_block(int width) { return width <= 4096 ? 1024 : 512; }

// H is the covariance of a matrix's inputs. The calibration text is short, so H's diagonal is
// raised. These were chosen on a 360M model, whose KL hardly changes around them.
constexpr float kLongestRow = 2;    // as a multiple of the median row's length
constexpr float kFloor = 0.05F;     // the share of the columns' mean size that is added to each
constexpr float kShrinkage = 0.3F;  // the share of each diagonal entry that is added to it
constexpr float kDamping = 0.05F;   // the share of the diagonal's mean that is added too
constexpr float kPriorRows = 256;   // an expert's H starts as so many rows of all experts' H

constexpr int kMostPooledRows = 4096;
constexpr int kRowsAtOnce = 112;

template <typename Values>
float mean_of(const Values& values) {
  return static_cast<float>(std::accumulate(values.begin(), values.end(), 0.0) / count_of(values));
}

// In tiles, since a column's values all fall into the same few cache sets.
template <typename Visit>
void for_each_above_diagonal(int size, Visit visit) {
  constexpr int kTile = 8;
  for (int top = 0; top < size; top += kTile) {
    for (int left = top; left < size; left += kTile) {
      for (int i = top; i < top + kTile; ++i) {
        for (int j = std::max(left, i + 1); j < left + kTile; ++j)
          visit(i * size + j, j * size + i);
      }
    }
  }
}

}  // namespace

InputStatistics::InputStatistics(Rows in, std::span<const float> weight_sizes,
                                 const cpu::Kernels& kernels, cpu::ThreadPool& pool)
    : in_(in), kernels_(kernels), pool_(pool) {
  weigh_rows();
  choose_factors(weight_sizes);
  const int rotations = in.width / rotation_block(in.width);
  const int usual = usual_block(in.width);
  const int count = std::max(1, (in.width + usual / 2 - 1) / usual);
  const auto start = [&](int index) {
    return rotations * index / count * rotation_block(in.width);
  };
  for (int index = 0; index < count; ++index) {
    blocks_.push_back({start(index), start(index + 1) - start(index), {}, {}});
  }
}

// A text's first token has activations thousands of times the usual in a few columns. They must
// count, since all later attention rests on them, but must not drown the rest. So each row is
// scaled to a length of at most a few, where the median is 1.
void InputStatistics::weigh_rows() {
  std::vector<float> lengths(in_.count);
  pool_.run(in_.count, [&](int row, int /*thread*/) {
    const float length = std::sqrt(kernels_.dot(row_of(in_, row), row_of(in_, row), in_.width));
    lengths[row] = std::isfinite(length) && length > 1e-15F ? length : 0;
  });
  row_weights_ = lengths;
  const auto middle = lengths.begin() + in_.count / 2;
  std::ranges::nth_element(lengths, middle);
  for (float& row : row_weights_) row = row > 0 ? 1 / std::max(*middle, row / kLongestRow) : 0;
}

// Take inputs of RMS a and weights of RMS w. Plain rounding errs least if the input is multiplied
// by sqrt(w / a) before it is rotated, and the weights divided by that. Feedback does a part of
// that work, and with it the fourth root of a does better.
void InputStatistics::choose_factors(std::span<const float> weight_sizes) {
  std::vector<float> sizes(in_.width);
  pool_.run(in_.width / kShortestRotation, [&](int index, int /*thread*/) {
    std::array<float, kShortestRotation> squares = {};
    for (int row = 0; row < in_.count; ++row) {
      if (row_weights_[row] == 0) continue;
      const float* values = row_of(in_, row) + index * kShortestRotation;
      for (int i = 0; i < kShortestRotation; ++i) {
        squares[i] += (values[i] * row_weights_[row]) * (values[i] * row_weights_[row]);
      }
    }
    std::ranges::transform(squares, &sizes[index * kShortestRotation],
                           [](float x) { return std::sqrt(x); });
  });
  const auto relative = [](float size, float mean) { return mean > 0 ? size / mean + kFloor : 1; };
  const float mean_input = mean_of(sizes);
  const float mean_weight = mean_of(weight_sizes);
  const float normalizer = 1 / std::sqrt(static_cast<float>(rotation_block(in_.width)));
  for (int i = 0; i < in_.width; ++i) {
    const float input = std::sqrt(relative(sizes[i], mean_input));
    factors_.push_back(normalizer * std::sqrt(relative(weight_sizes[i], mean_weight) / input));
  }
}

InputStatistics::Gram InputStatistics::gram(const Feedback& block, int first_row, int rows,
                                            int step) const {
  const int size = block.columns;
  const int stride = size + cpu::kLanes;
  Gram sums(static_cast<size_t>(size) * size);
  std::vector<float> values(static_cast<size_t>(kRowsAtOnce) * stride);
  std::vector<float> transposed(values.size());
  const float* factors = &factors_[block.first];
  for (int row = first_row; row < first_row + rows;) {
    int count = 0;
    for (; row < first_row + rows && count < kRowsAtOnce; row += step) {
      const float weight = row_weights_[row];
      if (weight == 0) continue;
      const float* from = row_of(in_, row) + block.first;
      float* to = &values[count++ * stride];
      for (int i = 0; i < size; ++i) to[i] = from[i] * weight * factors[i];
    }
    kernels_.add_gram({count, size, values.data(), transposed.data(), sums.data()});
  }
  return sums;
}

// Rotates H, and writes it as V D V' with V unit upper triangular. The cost of an error is then a
// sum of squares, one for each column, and each can be made small when that column is rounded.
void InputStatistics::factorize(Gram& gram, Feedback& block) const {
  const int size = block.columns;
  const auto row = [&](int index) { return &gram[static_cast<size_t>(index) * size]; };
  float trace = 1e-20F;
  for (int i = 0; i < size; ++i) trace += row(i)[i];
  for (float& value : gram) value = value / trace * static_cast<float>(size);
  for (int i = 0; i < size; ++i) row(i)[i] += kShrinkage * row(i)[i] + kDamping;
  for_each_above_diagonal(size, [&](int above, int below) { gram[below] = gram[above]; });

  const std::vector<float> ones(size, 1);
  const auto rotate_rows = [&] {
    for (int i = 0; i < size; ++i)
      kernels_.rotate(row(i), size, {ones.data(), rotation_block(in_.width)}, row(i));
  };
  const auto transpose = [&] {
    for_each_above_diagonal(size,
                            [&](int above, int below) { std::swap(gram[below], gram[above]); });
  };
  rotate_rows();
  transpose();
  rotate_rows();

  block.costs.resize(size);
  std::vector<float> scaled(size);
  for (int k = size - 1; k >= 0; --k) {
    // From the vector that k is in, where `scaled` still has zeros up to k.
    const int start = k / cpu::kLanes * cpu::kLanes;
    for (int m = k + 1; m < size; ++m) scaled[m] = row(k)[m] * block.costs[m];
    const auto rest = [&](int j) {
      return row(j)[k] - kernels_.dot(row(j) + start, &scaled[start], size - start);
    };
    block.costs[k] = std::max(rest(k), kDamping);
    for (int j = 0; j < k; ++j) row(j)[k] = rest(j) / block.costs[k];
  }
  transpose();
  block.shares = std::move(gram);
}

std::vector<Feedback> InputStatistics::feedback() {
  std::vector<Feedback> blocks = blocks_;
  pool_.run_throwing(count_of(blocks), [&](int index, int /*thread*/) {
    Gram sums = gram(blocks[index], 0, in_.count, 1);
    factorize(sums, blocks[index]);
  });
  return blocks;
}

std::vector<Feedback> InputStatistics::feedback(int first_row, int rows) {
  const auto step = static_cast<int>(ceil_div(in_.count, kMostPooledRows));
  const float share = kPriorRows / static_cast<float>(ceil_div(in_.count, step));
  std::vector<Feedback> blocks = blocks_;
  pooled_.resize(blocks.size());
  pool_.run_throwing(count_of(blocks), [&](int index, int /*thread*/) {
    if (pooled_[index].empty()) pooled_[index] = gram(blocks[index], 0, in_.count, step);
    Gram sums = gram(blocks[index], first_row, rows, 1);
    kernels_.add_scaled(pooled_[index].data(), share, count_of(sums), sums.data());
    factorize(sums, blocks[index]);
  });
  return blocks;
}

}  // namespace kapitsa::calibration
