#include "backend/cpu/attention_ops.h"

#include <algorithm>
#include <utility>

#include "backend/cpu/kv_layout.h"

namespace kapitsa::cpu {
namespace {

constexpr int kSplitTokens = kSplitBlocks * kBlockTokens;
constexpr int kEvenRuns = 4;  // for each thread; with so many, it matters little if one has more
constexpr int kSlotsPerQuery = 128;  // rotating and rounding it cost as much as scoring so many
// In multiplications of a KV head's queries by its keys. To divide less than this among threads
// saves less time than the separate job for storing then takes.
constexpr int64_t kLeastDividedWork = 256 << 10;

int slots_of(const Segment& segment) { return segment.history + segment.first + segment.count; }

// The splits that some row of the segment may see.
std::pair<int, int> splits_of(const Segment& segment, int window) {
  return {first_visible(segment.history, window) / kSplitTokens,
          static_cast<int>(ceil_div(slots_of(segment), kSplitTokens))};
}

}  // namespace

struct AttentionOps::Call {
  const KvLayer& cache;
  const AttentionInputs& in;
  Rows out = {};
  const Finisher& finisher;
  int size = cache.shape.head_size;
  int padded = padded_size(cache.shape);
  int part_size = padded + kLanes;
  int group = in.queries.width / size / cache.shape.heads;

  struct Query {
    int row;  // in its tree or chain
    int input;
    const float* values;
    const float* sink;
    float* out;
  };

  Query query(const QueryRun& run, int index) const {
    const int row = (run.first + index) / group;
    const int head = run.kv_head * group + (run.first + index) % group;
    const int input = run.input_row + row;
    return {run.segment->first + row, input, row_of(in.queries, input) + head * size,
            cache.sinks != nullptr ? cache.sinks + head : nullptr,
            row_of(out, input) + head * size};
  }
};

void AttentionOps::attend(const KvLayer& cache, const AttentionInputs& in, Rows out,
                          const Finisher& finisher) {
  const Call call = {cache, in, out, finisher};
  if (cache.shape.type == KvType::kQ8) return attend_in_integers(call);
  attend_in_floats(call);
}

// Long runs read the history fewer times, but there must be enough of them to keep the threads
// evenly busy, when each is cut into so many pieces.
void AttentionOps::plan_runs(const Call& call, int most_queries, int pieces) {
  const int heads = call.cache.shape.heads;
  const bool uneven = pieces == 1 && heads > pool_.active() && heads < 2 * pool_.active();
  const int64_t runs_for_threads = uneven ? 2 : ceil_div(pool_.active(), heads * pieces);
  runs_.clear();
  int input_row = 0;
  for (const Segment& segment : call.cache.segments) {
    const int queries = segment.count * call.group;
    const int64_t work = int64_t{queries} * call.size * (slots_of(segment) + kSlotsPerQuery);
    const int64_t wanted = work < kLeastDividedWork ? 1 : runs_for_threads;
    const auto length =
        static_cast<int>(ceil_div(queries, std::max(wanted, ceil_div(queries, most_queries))));
    for (int head = 0; head < heads; ++head) {
      for (int first = 0; first < queries; first += length) {
        runs_.push_back({&segment, input_row, head, first, std::min(length, queries - first)});
      }
    }
    input_row += segment.count;
  }
}

template <typename Task>
void AttentionOps::finish(const Call& call, int tasks, const Task& task) {
  const Stage last({.tasks = tasks}, task);
  call.finisher ? call.finisher(last) : pool_.run({&last, 1});
}

// Where a run has all of a segment's queries for its KV head, no other run reads that head's new
// keys and values. It then stores them itself, which saves the threads a hand-over.
template <typename Task>
void AttentionOps::for_each_run(const Call& call, const Task& task) {
  const bool stores = call.in.keys.count > 0;
  const bool alone = std::ranges::all_of(runs_, [](const QueryRun& run) { return run.first == 0; });
  if (stores && !alone) kv_.store(call.cache, call.in);
  finish(call, count_of(runs_), [&](int index, int thread) {
    const QueryRun& run = runs_[index];
    if (stores && alone) {
      kv_.store(call.cache, call.in,
                {run.segment, run.kv_head, run.segment->first, run.segment->count, run.input_row},
                scratch_[thread]);
    }
    task(run, thread);
  });
}

void AttentionOps::attend_in_floats(const Call& call) {
  const KvLayer& cache = call.cache;
  plan_runs(call, kMaxQueries, 1);

  int slots = 0;
  for (const Segment& segment : cache.segments) slots = std::max(slots, slots_of(segment));
  // The extra vector keeps the queries' scores out of each other's cache sets.
  const int score_stride = static_cast<int>(round_up(slots, kBlockTokens)) + kLanes;
  scratch_.reserve(size_t{kMaxQueries} * (2 * call.padded + score_stride));

  for_each_run(call, [&](const QueryRun& run, int thread) {
    float* rotated = scratch_[thread];
    const Segment& segment = *run.segment;
    const auto [window, bidirectional] = cache.visibility;
    const int earliest = segment.position(segment.tree != nullptr ? 0 : call.query(run, 0).row);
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
        .sums = rotated + kMaxQueries * call.padded,
        .scores = rotated + 2 * kMaxQueries * call.padded,
        .score_stride = score_stride};
    for (int at = 0; at < run.count; ++at) {
      const Call::Query query = call.query(run, at);
      task.row[at] = query.row;
      task.out[at] = query.out;
      task.sink[at] = query.sink;
      kernels_.rotate_head(query.values, call.size, call.in.query_rotary, query.input,
                           rotated + at * call.padded);
    }
    kernels_.attend(task);
  });
}

void AttentionOps::attend_in_integers(const Call& call) {
  int splits = 1;
  for (const Segment& segment : call.cache.segments) {
    const auto [first, end] = splits_of(segment, call.cache.visibility.window);
    splits = std::max(splits, end - first);
  }
  plan_runs(call, kMaxQ8Queries, splits);
  scratch_.reserve(sizeof(Q8Scratch) / sizeof(float) +
                   size_t{kMaxQ8Queries} * (2 * call.part_size + call.padded / sizeof(float)));

  const int runs = count_of(runs_);
  const int even = kEvenRuns * pool_.active();
  if (splits > 1 && runs < even && runs % pool_.active() != 0) {
    return attend_in_pieces(call, splits, std::min(splits, static_cast<int>(ceil_div(even, runs))));
  }
  for_each_run(call, [&](const QueryRun& run, int thread) { attend_whole(call, run, thread); });
}

// A thread's scratch has the Q8Scratch, two sets of parts, and the queries' codes.
Q8Task AttentionOps::begin_task(const Call& call, const QueryRun& run, int thread) const {
  const Segment& segment = *run.segment;
  const auto [window, bidirectional] = call.cache.visibility;
  auto* work = reinterpret_cast<Q8Scratch*>(scratch_[thread]);
  auto* floats = reinterpret_cast<float*>(work + 1);
  Q8Task task = {.head = head_of(call.cache.shape, segment.blocks, call.cache.layer, run.kv_head),
                 .history = segment.history,
                 .tree = segment.tree,
                 .slots = bidirectional ? slots_of(segment)
                                        : segment.history + call.query(run, run.count - 1).row + 1,
                 .first = slots_of(segment),
                 .end = 0,
                 .count = run.count,
                 .queries = work->queries,
                 .codes = reinterpret_cast<int8_t*>(floats + 2 * kMaxQ8Queries * call.part_size),
                 .work = work};
  for (int at = 0; at < run.count; ++at) {
    const Call::Query query = call.query(run, at);
    const int position = segment.position(query.row);
    const int reach = !bidirectional ? 1 : window > 0 ? window : task.slots;
    const Q8Query& own = work->queries[at] = {query.row, first_visible(position, window),
                                              std::min(position + reach, task.slots)};
    task.first = std::min(task.first, own.first);
    task.end = std::max(task.end, own.end);
    prefetch_head(call.query(run, std::min(at + 4, run.count - 1)).values, call.size);
    kernels_.rotate_head(query.values, call.size, call.in.query_rotary, query.input, floats);
    kernels_.round_query(task, at, floats, call.cache.scale());
  }
  return task;
}

void AttentionOps::attend_whole(const Call& call, const QueryRun& run, int thread) const {
  const Q8Task task = begin_task(call, run, thread);
  auto* parts = reinterpret_cast<float*>(task.work + 1);
  float* later = parts + run.count * call.part_size;
  int split = task.first / kSplitTokens;
  kernels_.attend_split(task, split, parts);
  while (++split * kSplitTokens < task.end) {
    kernels_.attend_split(task, split, later);
    for (int at = 0; at < run.count * call.part_size; at += call.part_size) {
      kernels_.fold_part(later + at, call.padded, parts + at);
    }
  }
  for (int at = 0; at < run.count; ++at) {
    const Call::Query query = call.query(run, at);
    prefetch_head(call.query(run, std::min(at + 4, run.count - 1)).out, call.size);
    kernels_.finish_part(task.head, parts + at * call.part_size, query.sink, query.out);
  }
}

// The parts are folded in the same order as above, so the threads change no bit.
void AttentionOps::attend_in_pieces(const Call& call, int splits, int pieces) {
  if (call.in.keys.count > 0) kv_.store(call.cache, call.in);
  const int window = call.cache.visibility.window;
  const int most = std::ranges::max(runs_, {}, &QueryRun::count).count;
  const ptrdiff_t split_size = ptrdiff_t{most} * call.part_size;
  parts_.reserve(runs_.size() * splits * split_size);
  const auto parts_of = [&](int run) { return parts_[0] + split_size * splits * run; };

  pool_.run(count_of(runs_) * pieces, [&](int index, int thread) {
    const QueryRun& run = runs_[index / pieces];
    const auto [first, end] = splits_of(*run.segment, window);
    const int from = (end - first) * (index % pieces) / pieces;
    const int to = (end - first) * (index % pieces + 1) / pieces;
    if (from == to) return;
    const Q8Task task = begin_task(call, run, thread);
    for (int at = from; at < to; ++at) {
      kernels_.attend_split(task, first + at, parts_of(index / pieces) + at * split_size);
    }
  });
  finish(call, count_of(runs_) * most, [&](int index, int /*thread*/) {
    const QueryRun& run = runs_[index / most];
    if (index % most >= run.count) return;
    const auto [first, end] = splits_of(*run.segment, window);
    float* part = parts_of(index / most) + index % most * call.part_size;
    for (int at = 1; at < end - first; ++at) {
      kernels_.fold_part(part + at * split_size, call.padded, part);
    }
    const Call::Query query = call.query(run, index % most);
    kernels_.finish_part(head_of(call.cache.shape, {}, 0, 0), part, query.sink, query.out);
  });
}

}  // namespace kapitsa::cpu
