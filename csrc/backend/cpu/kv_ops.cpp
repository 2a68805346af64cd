#include "backend/cpu/kv_ops.h"

#include <algorithm>

#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

int padded_size(KvShape shape) { return static_cast<int>(round_up(shape.head_size, kLanes)); }

size_t head_bytes(KvShape shape) {
  return sizeof(uint16_t) * 2 * kBlockTokens * padded_size(shape);
}

KvHead head_of(KvShape shape, std::span<std::byte* const> blocks, int layer, int head) {
  return {.blocks = blocks.data(),
          .offset = head_bytes(shape) * (layer * shape.heads + head),
          .size = shape.head_size,
          .padded_size = padded_size(shape)};
}

float* head_in(Rows rows, int row, int head, int head_size) {
  return row_of(rows, row) + head * head_size;
}

// A key's values lie a vector apart.
struct Slot {
  uint16_t* key;
  uint16_t* value;
};

Slot slot_of(const KvHead& head, int slot) {
  auto* start = reinterpret_cast<uint16_t*>(head.blocks[slot / kBlockTokens] + head.offset);
  const int place = slot % kBlockTokens;
  return {start + place / kLanes * head.padded_size * kLanes + place % kLanes,
          start + (kBlockTokens + place) * head.padded_size};
}

void move_slot(const KvHead& head, CompactionPlan::Move move) {
  const Slot from = slot_of(head, move.from);
  const Slot to = slot_of(head, move.to);
  for (int at = 0; at < head.size * kLanes; at += kLanes) to.key[at] = from.key[at];
  std::copy_n(from.value, head.size, to.value);
}

}  // namespace

size_t KvOps::block_bytes(KvShape shape) { return head_bytes(shape) * shape.layers * shape.heads; }

// Left to the first pass, every thread would fault on the same huge page, and each would clear one.
Buffer KvOps::allocate_block(KvShape shape) {
  const size_t bytes = block_bytes(shape);
  Buffer block = allocate_pages(bytes);
  pool_.run(static_cast<int>(bytes / kHugePage),
            [&](int page, int /*thread*/) { block.get()[page * kHugePage] = {}; });
  return block;
}

void KvOps::read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out) {
  for (int index = 0; index < shape.layers * shape.heads; ++index) {
    const Slot from = slot_of(head_of(shape, blocks, 0, index), slot);
    for (int at = 0; at < shape.head_size; ++at) *out++ = from.key[at * kLanes];
    out = std::copy_n(from.value, shape.head_size, out);
  }
}

void KvOps::store(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary) {
  const int size = cache.shape.head_size;
  scratch_.reserve(padded_size(cache.shape));
  pool_.run(cache.shape.heads, [&](int head, int thread) {
    int input = 0;
    for (const Segment& segment : cache.segments) {
      const KvHead stored = head_of(cache.shape, segment.blocks, cache.layer, head);
      for (int row = segment.first; row < segment.first + segment.count; ++row, ++input) {
        kernels_.rotate_head(head_in(keys, input, head, size), size, rotary, input,
                             scratch_[thread]);
        kernels_.store_kv(stored, segment.history + row, scratch_[thread],
                          head_in(values, input, head, size));
      }
    }
  });
}

// Long runs read the history fewer times, but there must be enough of them to keep the threads
// evenly busy.
void KvOps::plan_runs(const KvLayer& cache, int group) {
  const int heads = cache.shape.heads;
  const bool uneven = heads > pool_.threads() && heads < 2 * pool_.threads();
  const int64_t runs_for_threads = uneven ? 2 : ceil_div(pool_.threads(), heads);
  runs_.clear();
  int input_row = 0;
  for (const Segment& segment : cache.segments) {
    const int queries = segment.count * group;
    const auto length = static_cast<int>(
        ceil_div(queries, std::max(runs_for_threads, ceil_div(queries, kMaxQueries))));
    for (int head = 0; head < heads; ++head) {
      for (int first = 0; first < queries; first += length) {
        runs_.push_back({&segment, input_row, head, first, std::min(length, queries - first)});
      }
    }
    input_row += segment.count;
  }
}

void KvOps::attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out) {
  const int size = cache.shape.head_size;
  const int padded = padded_size(cache.shape);
  const int group = queries.width / size / cache.shape.heads;
  plan_runs(cache, group);

  int slots = 0;
  for (const Segment& segment : cache.segments) {
    slots = std::max(slots, segment.history + segment.first + segment.count);
  }
  // The extra vector keeps the queries' scores out of each other's cache sets.
  const int score_stride = static_cast<int>(round_up(slots, kBlockTokens)) + kLanes;
  scratch_.reserve(size_t{kMaxQueries} * (2 * padded + score_stride));

  pool_.run(count_of(runs_), [&](int index, int thread) {
    const QueryRun& run = runs_[index];
    float* rotated = scratch_[thread];
    const Segment& segment = *run.segment;
    const auto [window, bidirectional] = cache.visibility;
    const int earliest =
        segment.position(segment.tree != nullptr ? 0 : segment.first + run.first / group);
    const int skipped = first_visible(earliest, window) / kBlockTokens;
    const int history = segment.history - skipped * kBlockTokens;
    AttentionTask task = {
        .head = head_of(cache.shape, segment.blocks.subspan(skipped), cache.layer, run.kv_head),
        .history = history,
        .tree = segment.tree,
        .window = window,
        .visible_slots = bidirectional ? history + segment.count : 0,
        .scale = cache.scale(),
        .count = run.count,
        .row = {},
        .out = {},
        .sink = {},
        .queries = rotated,
        .sums = rotated + kMaxQueries * padded,
        .scores = rotated + 2 * kMaxQueries * padded,
        .score_stride = score_stride};
    for (int query = 0; query < run.count; ++query) {
      const int row = (run.first + query) / group;
      const int head = run.kv_head * group + (run.first + query) % group;
      const int input = run.input_row + row;
      task.row[query] = segment.first + row;
      task.out[query] = head_in(out, input, head, size);
      if (cache.sinks != nullptr) task.sink[query] = cache.sinks + head;
      kernels_.rotate_head(head_in(queries, input, head, size), size, rotary, input,
                           rotated + query * padded);
    }
    kernels_.attend(task);
  });
}

void KvOps::compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan) {
  if (plan.count == 0) return;
  pool_.run(shape.layers, [&](int layer, int /*thread*/) {
    for (int head = 0; head < shape.heads; ++head) {
      const KvHead stored = head_of(shape, blocks, layer, head);
      for (int move = 0; move < plan.count; ++move) move_slot(stored, plan.moves[move]);
    }
  });
}

}  // namespace kapitsa::cpu
