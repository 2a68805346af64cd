// It is a thousandth of its layer's work, so plain loops serve every instruction set.
#include "backend/cpu/short_convolution.h"

#include <algorithm>
#include <array>

namespace kapitsa::cpu {
namespace {

constexpr int kChannelsPerTask = 256;
constexpr int64_t kProductsWorthSharing = 32768;

// Some of the channels of one segment.
class ChannelRange {
 public:
  ChannelRange(const RecurrentLayer& layer, const Segment& segment,
               const ShortConvolution& convolution, int first)
      : layer_(layer),
        segment_(segment),
        convolution_(convolution),
        first_(first),
        count_(std::min(kChannelsPerTask, convolution.channels - first)) {}

  void run(Rows in, Rows out) {
    for (const int row : segment_.recurrent.pending) append(stashed(row));
    std::array<float, kChannelsPerTask> product = {};
    for (int at = 0; at < segment_.count; ++at) {
      const float* gates = row_of(in, at) + first_;
      const int row = segment_.first + at;
      float* own = segment_.tree != nullptr ? stashed(row) : product.data();
      for (int c = 0; c < count_; ++c) own[c] = gates[c] * gates[2 * convolution_.channels + c];
      convolve(inputs_of(row, own), gates + convolution_.channels, row_of(out, at) + first_);
      if (segment_.tree == nullptr) append(own);
    }
  }

 private:
  using Inputs = std::array<const float*, kMostTaps>;  // oldest first

  float* history(int tap) const {
    return layer_.state(segment_) + tap * convolution_.channels + first_;
  }
  float* stashed(int row) const { return layer_.record_by_row(segment_, row) + first_; }

  void append(const float* product) const {
    const int last = convolution_.taps - 2;
    for (int tap = 0; tap < last; ++tap) std::copy_n(history(tap + 1), count_, history(tap));
    std::copy_n(product, count_, history(last));
  }

  // The history, then the row's ancestors, and then itself.
  Inputs inputs_of(int row, const float* own) const {
    Inputs inputs = {};
    int tap = convolution_.taps - 1;
    inputs[tap--] = own;
    for (; segment_.tree != nullptr && row > 0 && tap >= 0; --tap) {
      row = segment_.tree->parent[row];
      inputs[tap] = stashed(row);
    }
    for (int kept = convolution_.taps - 2; tap >= 0; --tap, --kept) inputs[tap] = history(kept);
    return inputs;
  }

  void convolve(const Inputs& inputs, const float* gate, float* out) const {
    std::array<float, kChannelsPerTask> sums = {};
    if (convolution_.bias != nullptr) std::copy_n(convolution_.bias + first_, count_, sums.begin());
    for (int tap = 0; tap < convolution_.taps; ++tap) {
      const float* weights = convolution_.weights + tap * convolution_.channels + first_;
      for (int c = 0; c < count_; ++c) sums[c] += weights[c] * inputs[tap][c];
    }
    for (int c = 0; c < count_; ++c) out[c] = gate[c] * sums[c];
  }

  const RecurrentLayer& layer_;
  const Segment& segment_;
  const ShortConvolution& convolution_;
  int first_;
  int count_;
};

}  // namespace

void run_short_convolution(ThreadPool& pool, const RecurrentLayer& layer,
                           const ShortConvolution& convolution, Rows in, Rows out) {
  const auto run = [&](int task, int /*thread*/) {
    int first = 0;
    for (const Segment& segment : layer.segments) {
      ChannelRange(layer, segment, convolution, task * kChannelsPerTask)
          .run(slice(in, first, segment.count), slice(out, first, segment.count));
      first += segment.count;
    }
  };
  const auto tasks = static_cast<int>(ceil_div(convolution.channels, kChannelsPerTask));
  if (int64_t{out.count} * out.width * convolution.taps >= kProductsWorthSharing) {
    return pool.run(tasks, run);
  }
  for (int task = 0; task < tasks; ++task) run(task, 0);
}

}  // namespace kapitsa::cpu
