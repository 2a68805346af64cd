#include "backend/metal/delta_ops.h"

#include <algorithm>
#include <array>

namespace kapitsa::metal {
namespace {

using shader::kNone;

constexpr int kLargestKey = 256;

static_assert(kMaxTreeRows <= 1 << shader::kSavedStates);

int padded_key_size(DeltaShape shape) {
  return static_cast<int>(round_up(shape.key_size, shader::kLanes));
}

size_t state_floats(DeltaShape shape) {
  return static_cast<size_t>(shape.value_heads) * shape.value_size * padded_key_size(shape);
}

size_t history_floats(DeltaShape shape) {
  return static_cast<size_t>(shape.taps - 1) * channels_of(shape);
}

int record_floats(DeltaShape shape) { return channels_of(shape) + 2 * shape.value_heads; }

}  // namespace

std::array<const char*, 3> DeltaOps::kernels_for(DeltaShape shape) {
  return {"delta_prepare", shape.key_size <= 128 ? "delta_advance_128" : "delta_advance_256",
          "delta_finish"};
}

RecurrentBytes DeltaOps::bytes(DeltaShape shape) {
  require_fit(shape.key_size <= kLargestKey, "Metal runs delta keys of up to ", kLargestKey,
              " values, not ", shape.key_size, "; use device 'cpu'");
  return {.state = sizeof(float) * (state_floats(shape) + history_floats(shape)),
          .record = sizeof(float) * record_floats(shape)};
}

void DeltaOps::run(const DeltaLayer& layer, const DeltaWeights& weights, const DeltaInputs& in,
                   Rows out) {
  stream_.begin();
  steps_.clear();
  segments_.clear();
  int rows = 0;
  for (const Segment& segment : layer.segments) {
    plan(layer, segment, rows);
    rows += segment.count;
  }
  if (steps_.empty()) return;

  const DeltaShape shape = layer.shape;
  const int steps = count_of(steps_);
  const int prepared_floats =
      2 * shape.key_heads * padded_key_size(shape) + shape.value_heads * (shape.value_size + 2);
  const shader::DeltaArguments args = {
      .steps = stream_.upload<shader::DeltaStep>(steps_),
      .segments = stream_.upload<shader::DeltaSegment>(segments_),
      .convolution = stream_.pointer(weights.convolution, shape.taps * channels_of(shape)),
      .log_decay = stream_.pointer(weights.log_decay, shape.value_heads),
      .time_bias = stream_.pointer(weights.time_bias, shape.value_heads),
      .gain = stream_.pointer(weights.gain, shape.value_size),
      .mixed = stream_.view(in.mixed),
      .gate = stream_.view(in.gate),
      .time = stream_.view(in.time),
      .strength = stream_.view(in.strength),
      .out = stream_.view(out),
      .prepared = stream_.scratch_rows(steps, prepared_floats),
      .epsilon = weights.epsilon,
      .key_heads = shape.key_heads,
      .value_heads = shape.value_heads,
      .key_size = shape.key_size,
      .padded_key_size = padded_key_size(shape),
      .value_size = shape.value_size,
      .channels = channels_of(shape),
      .taps = shape.taps,
      .tiled_heads = shape.tiled_heads ? 1 : 0,
      .sigmoid_gate = weights.sigmoid_gate ? 1 : 0,
      .segment_count = count_of(segments_)};
  const auto [prepare, advance, finish] = kernels_for(shape);
  stream_.dispatch(prepare, args,
                   {groups_for_simdgroups(2 * shape.key_heads + shape.value_heads), steps});
  stream_.dispatch(advance, args,
                   {groups_for_simdgroups(shape.value_size), shape.value_heads, args.segment_count},
                   int64_t{4} * steps * static_cast<int64_t>(state_floats(shape)));
  const int64_t groups =
      std::max(groups_for_threads(record_floats(shape)), groups_for_simdgroups(shape.value_heads));
  stream_.dispatch(finish, args, {groups, args.segment_count + rows});
}

int DeltaOps::add_step(int row, bool stashed, int parent) {
  steps_.push_back({count_of(segments_), row, stashed ? 1 : 0, parent, kNone, kNone});
  return count_of(steps_) - 1;
}

void DeltaOps::plan(const DeltaLayer& layer, const Segment& segment, int input_row) {
  const int first_step = count_of(steps_);
  int last = kNone;
  for (const int row : segment.recurrent.pending) last = add_step(row, true, last);
  for (int row = 0; segment.tree == nullptr && row < segment.count; ++row) {
    last = add_step(input_row + row, false, last);
  }
  const int committed_end = count_of(steps_);
  if (segment.tree != nullptr) plan_tree(segment, input_row, last);

  const DeltaShape shape = layer.shape;
  const size_t stash_floats = size_t{kMaxTreeRows} * record_floats(shape);
  float* state = layer.state(segment);
  float* stash = layer.records_by_layer(segment);
  segments_.push_back(
      {.state = stream_.pointer(state, state_floats(shape)),
       .history = stream_.pointer(state + state_floats(shape), history_floats(shape)),
       .stash = stream_.pointer(stash, stash_floats),
       .first_step = first_step,
       .committed_end = committed_end,
       .end = count_of(steps_),
       .input_row = input_row,
       .first_stashed = segment.first,
       .stashed_rows = segment.tree != nullptr ? segment.count : 0});
}

// Lists the new rows and their ancestors depth first, with each row's largest branch last. A state
// is then saved only while a branch of under half its rows runs, so few are saved at a time.
void DeltaOps::plan_tree(const Segment& segment, int input_row, int last_step) {
  const KfTree& tree = *segment.tree;
  const int end = segment.first + segment.count;
  std::array<int, kMaxTreeRows> size = {};  // of each branch, in rows that are needed
  std::array<int, kMaxTreeRows> largest_child = {};
  for (int row = end - 1; row >= 0; --row) {
    if (row >= segment.first || size[row] > 0) size[row] += 1;
    if (row == 0 || size[row] == 0) continue;
    const int parent = tree.parent[row];
    size[parent] += size[row];
    if (largest_child[parent] == 0 || size[row] > size[largest_child[parent]]) {
      largest_child[parent] = row;
    }
  }

  const auto visit = [&](const auto& self, int row, int parent, int saved) -> void {
    const bool stashed = row < segment.first;
    const int step = add_step(stashed ? row : input_row + row - segment.first, stashed, parent);
    if (row > 0 && parent != step - 1) steps_[step].restore = steps_[parent].save;
    for (int child = row + 1; child < end; ++child) {
      if (tree.parent[child] != row || size[child] == 0 || child == largest_child[row]) continue;
      steps_[step].save = saved;
      self(self, child, step, saved + 1);
    }
    if (largest_child[row] != 0) self(self, largest_child[row], step, saved);
  };
  if (size[0] > 0) visit(visit, 0, last_step, 0);
}

}  // namespace kapitsa::metal
