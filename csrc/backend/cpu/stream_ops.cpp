#include "backend/cpu/stream_ops.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "backend/cpu/for_each_row.h"

namespace kapitsa::cpu {
namespace {

constexpr int kStretch = 256;  // values of a row, whose partial results stay on the stack

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

class CpuStreamOps final : public StreamOps {
 public:
  CpuStreamOps(const Kernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  void norm(Rows state, int streams, const float* gain, float epsilon, Rows out) override {
    const int hidden = state.width / streams;
    for_each_row(pool_, state, [&](int row) {
      for (int at = 0; at < state.width; at += hidden) {
        kernels_.rms_norm(row_of(state, row) + at, gain + at, epsilon, hidden,
                          row_of(out, row) + at);
      }
    });
  }

  void gated_sum(Rows values, Rows gates, Rows out) override {
    for_each_row(pool_, values, [&](int row) {
      float* sum = row_of(out, row);
      std::copy_n(row_of(values, row), out.width, sum);
      kernels_.sigmoid_gate(sum, row_of(gates, row), out.width);
      for (int at = out.width; at < values.width; at += out.width) {
        kernels_.sigmoid_gate(row_of(values, row) + at, row_of(gates, row) + at, out.width);
        kernels_.add_scaled(row_of(values, row) + at, 1, out.width, sum);
      }
    });
  }

  void add_shares(Rows branch, Rows shares, Rows state) override {
    for_each_row(pool_, state, [&](int row) {
      for (int stream = 0; stream < shares.width; ++stream) {
        kernels_.add_scaled(row_of(branch, row), 2 * logistic(row_of(shares, row)[stream]),
                            branch.width, row_of(state, row) + stream * branch.width);
      }
    });
  }

  void take_values(Rows keys, Rows queries, Rows values) override {
    const int hidden = values.width;
    for_each_row(pool_, keys, [&](int row) {
      for (int at = 0; at < keys.width; at += hidden) {
        float* key = row_of(keys, row) + at;
        const float agreement = kernels_.dot(key, row_of(queries, row) + at, hidden) /
                                std::sqrt(static_cast<float>(hidden));
        const float root = std::sqrt(std::max(std::abs(agreement), kLeastAgreement));
        std::fill_n(key, hidden, 0.0F);
        kernels_.add_scaled(row_of(values, row),
                            logistic(agreement == 0 ? 0 : std::copysign(root, agreement)), hidden,
                            key);
      }
    });
  }

  void copy_rows(std::span<const RowCopy> copies, int width) override {
    for (const auto& [from, to] : copies) std::copy_n(from, width, to);
  }

  void add_convolution(const float* weights, std::span<const float* const> inputs, Rows taken,
                       Rows state) override {
    const int taps = count_of(inputs) / state.count;
    for_each_row(pool_, state, [&](int row) {
      for (int first = 0; first < state.width; first += kStretch) {
        const int count = std::min(kStretch, state.width - first);
        std::array<float, kStretch> sums = {};
        for (int tap = 0; tap < taps; ++tap) {
          const float* weight = weights + tap * state.width + first;
          const float* input = inputs[row * taps + tap] + first;
          for (int at = 0; at < count; ++at) sums[at] += weight[at] * input[at];
        }
        kernels_.sigmoid_gate(sums.data(), sums.data(), count);
        kernels_.add_scaled(row_of(taken, row) + first, 1, count, sums.data());
        kernels_.add_scaled(sums.data(), 1, count, row_of(state, row) + first);
      }
    });
  }

  float* record(const RecurrentLayer& layer, const Segment& segment, int row,
                int /*floats*/) const override {
    return layer.record_by_row(segment, row);
  }

  Rows host_rows(int count, int width) override {
    host_rows_.resize(std::max(host_rows_.size(), static_cast<size_t>(count) * width));
    return {host_rows_.data(), count, width};
  }

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<float> host_rows_;
};

}  // namespace

std::unique_ptr<StreamOps> make_stream_ops(const Kernels& kernels, ThreadPool& pool) {
  return std::make_unique<CpuStreamOps>(kernels, pool);
}

}  // namespace kapitsa::cpu
