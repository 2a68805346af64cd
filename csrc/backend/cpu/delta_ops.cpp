#include "backend/cpu/delta_ops.h"

#include <algorithm>
#include <array>

namespace kapitsa::cpu {
namespace {

int padded(int size) { return static_cast<int>(round_up(size, kLanes)); }

size_t head_floats(DeltaShape shape) {
  return static_cast<size_t>(padded(shape.key_size)) * padded(shape.value_size);
}

size_t layer_floats(DeltaShape shape) {
  return head_floats(shape) * shape.value_heads + padded(channels_of(shape) * (shape.taps - 1));
}

// A row's record in the stash: its convolution input, its time step and its strength.
size_t record_floats(DeltaShape shape) { return channels_of(shape) + 2 * shape.value_heads; }

float* history_of(const DeltaLayer& layer, const Segment& segment, int tap) {
  return layer.state(segment) + head_floats(layer.shape) * layer.shape.value_heads +
         tap * channels_of(layer.shape);
}

}  // namespace

RecurrentBytes DeltaOps::bytes(DeltaShape shape) {
  return {.state = sizeof(float) * layer_floats(shape),
          .record = sizeof(float) * record_floats(shape)};
}

void DeltaOps::run(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in,
                   Rows out) {
  int first = 0;
  for (const Segment& segment : layer.segments) {
    const auto own = [&](Rows rows) { return slice(rows, first, segment.count); };
    const int committed = plan(
        layer, segment, {own(in.mixed), own(in.gate), own(in.time), own(in.strength)}, own(out));
    if (!steps_.empty()) run_heads(layer, segment, weights);
    keep_inputs(layer, segment, committed);
    first += segment.count;
  }
}

// A step convolves over what its parent saw, moved up by one, and its own input.
void DeltaOps::add_step(const DeltaLayer& layer, const Segment& segment, DeltaStep step,
                        const float* input, int parent) {
  const int last = layer.shape.taps - 1;
  for (int tap = 0; tap < last; ++tap) {
    step.taps[tap] = parent < 0 ? history_of(layer, segment, tap) : steps_[parent].taps[tap + 1];
  }
  step.taps[last] = input;
  steps_.push_back(step);
}

// Lists the pending path, and then the segment's rows with any ancestors from an earlier pass.
// Returns how many of these steps, from the first, change the state for good.
int DeltaOps::plan(const DeltaLayer& layer, const Segment& segment, const DeltaInputs& in,
                   Rows out) {
  const auto add_stashed = [&](int row, int parent, int from, int to) {
    const float* input = layer.record_by_row(segment, row);
    const float* time = input + channels_of(layer.shape);
    add_step(layer, segment, {{}, time, time + layer.shape.value_heads, nullptr, nullptr, from, to},
             input, parent);
  };
  const auto add_new = [&](int at, int parent, int from, int to) {
    add_step(layer, segment,
             {{},
              row_of(in.time, at),
              row_of(in.strength, at),
              row_of(in.gate, at),
              row_of(out, at),
              from,
              to},
             row_of(in.mixed, at), parent);
  };

  steps_.clear();
  for (const int row : segment.recurrent.pending) {
    add_stashed(row, count_of(steps_) - 1, kCommitted, kCommitted);
  }
  if (segment.tree == nullptr) {
    for (int at = 0; at < segment.count; ++at)
      add_new(at, count_of(steps_) - 1, kCommitted, kCommitted);
    return count_of(steps_);
  }

  const KfTree& tree = *segment.tree;
  const int committed = count_of(steps_);
  const int end = segment.first + segment.count;
  uint64_t needed = 0;
  for (int row = segment.first; row < end; ++row) needed |= tree.mask[row];
  std::array<int, kMaxTreeRows> last_child = {};
  for (int row = 1; row < end; ++row) {
    if ((needed >> row & 1) != 0) last_child[tree.parent[row]] = row;
  }
  std::array<int, kMaxTreeRows> step_of = {};
  for (int row = 0, slots = 0; row < end; ++row) {
    if ((needed >> row & 1) == 0) continue;
    const int parent = row == 0 ? committed - 1 : step_of[tree.parent[row]];
    const int from = row == 0 ? kCommitted : steps_[parent].to;
    // Nobody needs a row's state after its last child, which may therefore overwrite it.
    const int to = row > 0 && last_child[tree.parent[row]] == row ? from : slots++;
    step_of[row] = count_of(steps_);
    if (row < segment.first) {
      add_stashed(row, parent, from, to);
    } else {
      add_new(row - segment.first, parent, from, to);
    }
  }
  return committed;
}

void DeltaOps::run_heads(const DeltaLayer& layer, const Segment& segment,
                         const DeltaWeights& weights) {
  const DeltaShape shape = layer.shape;
  const int keys = padded(shape.key_size);
  const int values = padded(shape.value_size);
  const size_t strip_floats = static_cast<size_t>(keys) * kLanes * kMostStrips *
                              (1 + std::ranges::max(steps_, {}, &DeltaStep::to).to);
  scratch_.reserve(strip_floats + steps_.size() * (2 * keys + values + kLanes));
  pool_.run(shape.value_heads, [&](int head, int thread) {
    const int sharing = shape.value_heads / shape.key_heads;
    kernels_.delta_head({.shape = shape,
                         .weights = weights,
                         .channels = channels_of(shape),
                         .padded_key_size = keys,
                         .padded_value_size = values,
                         .head = head,
                         .key_head = shape.tiled_heads ? head % shape.key_heads : head / sharing,
                         .steps = steps_.data(),
                         .count = count_of(steps_),
                         .state = layer.state(segment) + head * head_floats(shape),
                         .strips = scratch_[thread],
                         .step_values = scratch_[thread] + strip_floats});
  });
}

// In this order, because the history may come from records that the new rows replace.
void DeltaOps::keep_inputs(const DeltaLayer& layer, const Segment& segment, int committed) const {
  const DeltaShape shape = layer.shape;
  const int channels = channels_of(shape);
  for (int tap = 0; committed > 0 && tap + 1 < shape.taps; ++tap) {
    std::copy_n(steps_[committed - 1].taps[tap + 1], channels, history_of(layer, segment, tap));
  }
  if (segment.tree == nullptr) return;
  for (int at = 0; at < segment.count; ++at) {
    const DeltaStep& step = steps_[count_of(steps_) - segment.count + at];
    float* record = layer.record_by_row(segment, segment.first + at);
    record = std::copy_n(step.taps[shape.taps - 1], channels, record);
    record = std::copy_n(step.time, shape.value_heads, record);
    std::copy_n(step.strength, shape.value_heads, record);
  }
}

}  // namespace kapitsa::cpu
