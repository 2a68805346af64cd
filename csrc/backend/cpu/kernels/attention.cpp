// Tree attention at logical positions.
//
// A score is a chain of FMAs over the head's values, so it does not matter in which slot its key
// lies. Each query's scores are then gathered into position order. From there on a tree row does
// exactly what plain decoding does at its position: the same lanes add up the softmax, and values
// are added one position after another. A position outside the window has a weight of exactly 0.
#include "backend/cpu/kernels/multiply_add.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr float kLargestHalf = 65504;
constexpr int kShortHistory = 160;

Half* keys_of(const KvHead& head, int block) {
  return reinterpret_cast<Half*>(head.blocks[block] + head.offset);
}

Half* values_of(const KvHead& head, int slot) {
  return keys_of(head, slot / kBlockTokens) +
         (kBlockTokens + slot % kBlockTokens) * head.padded_size;
}

float* scores_of(const AttentionTask& task, int query) {
  return task.scores + static_cast<ptrdiff_t>(query) * task.score_stride;
}

// What to prefetch while reading `current`. A short history is over before that gains anything on
// the part that comes next, so it prepares the same part of the next head.
const Half* upcoming(const AttentionTask& task, const Half* current, const Half* next) {
  return task.history < kShortHistory ? current + 2 * kBlockTokens * task.head.padded_size : next;
}

void score_slots(const AttentionTask& task, int slots) {
  const KvHead& head = task.head;
  for (int first = 0; first < slots; first += kBlockTokens) {
    const int block = first / kBlockTokens;
    const Half* next = first + kBlockTokens < slots ? keys_of(head, block + 1) : values_of(head, 0);
    multiply_add(MultiplyAdd<Half>{
        .rows = task.count,
        .vectors = (lesser(kBlockTokens, slots - first) + kLanes - 1) / kLanes,
        .steps = head.size,
        .left = task.queries,
        .left_stride = head.padded_size,
        .right = keys_of(head, block),
        .right_step = kLanes,
        .right_vector = head.padded_size * kLanes,
        .sums = task.scores + first,
        .sums_stride = task.score_stride,
        .from_zero = true,
        .upcoming = upcoming(task, keys_of(head, block), next),
    });
  }
}

// Moves the scores of a query's ancestors from their slots to their positions. Returns how many
// positions it sees.
int gather_path(const AttentionTask& task, int query) {
  if (task.tree == nullptr) return task.history + task.row[query] + 1;
  float* scores = scores_of(task, query) + task.history;
  int depth = 0;
  for (uint64_t rest = task.tree->mask[task.row[query]]; rest != 0; rest &= rest - 1) {
    scores[depth++] = scores[__builtin_ctzll(rest)];
  }
  return task.history + depth;
}

// Leaves a weight of e^-80 to what a bidirectional query may not see.
int mask_scores(const AttentionTask& task, int query, int slots) {
  const int position = task.history + task.row[query];
  const int reach = task.window > 0 ? task.window : slots;
  float* scores = scores_of(task, query);
  for (int slot = 0; slot <= position - reach; ++slot) scores[slot] = kLowest;
  for (int slot = position + reach; slot < slots; ++slot) scores[slot] = kLowest;
  return slots;
}

// Replaces a query's scores by unnormalised softmax weights, of which only those from `first` to
// `end` count, and returns their sum.
float exponentiate(const AttentionTask& task, int query, int first, int end) {
  float* scores = scores_of(task, query);
  const int start = first - first % kLanes;
  for (int at = start; at < first; ++at) scores[at] = kLowest;
  for (int at = end; at % kLanes != 0; ++at) scores[at] = kLowest;
  Floats highest = splat(kLowest);
  for (int at = start; at < end; at += kLanes) highest = max(highest, load(scores + at));
  highest = splat(max_of_lanes(highest));
  const Floats scale = splat(task.scale);
  Floats total = splat(0);
  for (int at = start; at < end; at += kLanes) {
    const Floats weights = exp((load(scores + at) - highest) * scale);
    store(scores + at, weights);
    total = total + weights;
  }
  for (int at = 0; at < first; ++at) scores[at] = 0;
  const float* sink = task.sink[query];
  return sum_of_lanes(total) +
         (sink != nullptr ? max_of_lanes(exp(splat(*sink) - highest * scale)) : 0);
}

// Adds the values of `count` positions from `position` on, which lie in the slots from `slot` on.
void add_values(const AttentionTask& task, int first_query, int queries, int position, int slot,
                int count) {
  const KvHead& head = task.head;
  while (count > 0) {
    const int steps = lesser(count, kBlockTokens - slot % kBlockTokens);
    const Half* next = values_of(head, count > steps ? slot + steps : slot);
    multiply_add(MultiplyAdd<Half>{
        .rows = queries,
        .vectors = head.padded_size / kLanes,
        .steps = steps,
        .left = scores_of(task, first_query) + position,
        .left_stride = task.score_stride,
        .right = values_of(head, slot),
        .right_step = head.padded_size,
        .right_vector = kLanes,
        .sums = task.sums + first_query * head.padded_size,
        .sums_stride = head.padded_size,
        .from_zero = position == 0,
        .upcoming = upcoming(task, values_of(head, slot), next),
    });
    position += steps;
    slot += steps;
    count -= steps;
  }
}

// Adds what a query sees beyond the first `shared` positions.
void add_own_values(const AttentionTask& task, int query, int shared) {
  if (task.tree == nullptr) {
    add_values(task, query, 1, shared, shared, task.history + task.row[query] + 1 - shared);
    return;
  }
  int position = shared;
  for (uint64_t rest = task.tree->mask[task.row[query]] >> 1; rest != 0; rest &= rest - 1) {
    add_values(task, query, 1, position++, shared + __builtin_ctzll(rest), 1);
  }
}

}  // namespace

void store_kv(const KvHead& head, int slot, const float* key, const float* value) {
  const int tile = slot % kBlockTokens / kLanes;
  Half* keys =
      keys_of(head, slot / kBlockTokens) + tile * head.padded_size * kLanes + slot % kLanes;
  Half* values = values_of(head, slot);
  for (int at = 0; at < head.size; at += kLanes) {
    Half halves[kLanes];
    store(halves, clamp(load(key + at, head.size - at), -kLargestHalf, kLargestHalf));
    for (int lane = 0; lane < kLanes; ++lane) keys[(at + lane) * kLanes] = halves[lane];
    store(values + at, clamp(load(value + at, head.size - at), -kLargestHalf, kLargestHalf));
  }
}

void attend(const AttentionTask& task) {
  const KvHead& head = task.head;
  const bool masked = task.visible_slots > 0;
  const int slots = masked ? task.visible_slots : task.history + task.row[task.count - 1] + 1;
  score_slots(task, slots);

  float totals[kMaxQueries];
  for (int query = 0; query < task.count; ++query) {
    const int seen = masked ? mask_scores(task, query, slots) : gather_path(task, query);
    const int first = !masked && task.window > 0 && seen > task.window ? seen - task.window : 0;
    totals[query] = exponentiate(task, query, first, seen);
  }

  // All rows of a tree see its anchor, and all rows of a chain see those before them.
  const int shared = masked ? slots : task.history + (task.tree != nullptr ? 0 : task.row[0]) + 1;
  add_values(task, 0, task.count, 0, 0, shared);
  for (int query = 0; query < task.count; ++query) {
    if (!masked) add_own_values(task, query, shared);
    const float* sums = task.sums + query * head.padded_size;
    for (int at = 0; at < head.size; at += kLanes) {
      store(task.out[query] + at, load(sums + at) / splat(totals[query]), head.size - at);
    }
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
