// Attention in 8-bit integers, at logical positions.
//
// Queries, keys and values go through a Hadamard transform, and are rounded with one scale for each
// head and position. A value's scale joins its softmax weight as a term in the exponent, and those
// weights are rounded with one scale for each block of positions. Both products are then sums of
// whole numbers, which come out the same from any slots. All sums of floats go by position: within
// a block by lane, within a split block after block, and then split after split. What a query does
// not see adds exactly 0.
//
// Scores are in units of log 2.
#include "backend/cpu/kernels/byte_product.h"
#include "backend/cpu/kernels/hadamard.h"

namespace kapitsa::cpu::KAPITSA_ISA {
namespace {

constexpr int kBlockVectors = kBlockTokens / kLanes;
constexpr float kLargestCode = 127;
constexpr float kLargestWeight = 127;
constexpr float kSmallestScale = 0x1p-40F;
constexpr float kBitsPerNat = 1.44269504F;  // NOLINT(modernize-use-std-numbers)

// factor * 2^x, to 1 part in 9,000 from -80 to 80, and exact at whole numbers. A NaN stays one.
KAPITSA_INLINE Floats power_of_two(Floats x, float factor = 1) {
  constexpr float kRounder = 0x1.8p23F + 127;  // as in exp
  x = max(splat(-80), x);
  const Floats rounded = x + splat(kRounder);
  const Floats rest = x - (rounded - splat(kRounder));
  Floats series = fma(splat(factor * 0.05500893F), rest, splat(factor * 0.24221097F));
  series = fma(fma(series, rest, splat(factor * 0.69328293F)), rest, splat(factor));
  return series * low_bits_as_exponent(rounded);
}

// At least log2(x), and at most 0.012 more.
float log2_from_above(float x) {
  int32_t bits = 0;
  std::memcpy(&bits, &x, sizeof bits);
  const float rest = static_cast<float>(bits & 0x7FFFFF) * 0x1p-23F;
  return static_cast<float>((bits >> 23) - 127) + rest + 0.3466F * rest * (1 - rest) + 0.006F;
}

// The transform mixes as many values at a time as the head's size allows.
int transform_size(const KvHead& head) { return head.padded_size & -head.padded_size; }

void transform(const KvHead& head, float* values) {
  for (int at = 0; at < head.padded_size; at += transform_size(head)) {
    hadamard(values + at, transform_size(head));
  }
}

// Pads and transforms a head in place, and returns the largest of magnitude(values). That is a NaN
// if any value is not finite, so that the fault reaches the logits.
template <typename Magnitude>
float spread(const KvHead& head, float* values, Magnitude magnitude) {
  for (int at = head.size; at < head.padded_size; ++at) values[at] = 0;
  transform(head, values);
  Floats largest = splat(kSmallestScale);
  Floats faults = splat(0);
  for (int at = 0; at < head.padded_size; at += kLanes) {
    largest = max(largest, magnitude(load(values + at)));
    faults = fma(load(values + at), splat(0), faults);
  }
  return max_of_lanes(largest) + sum_of_lanes(faults);
}

constexpr auto kAbsolute = [](Floats x) { return max(x, splat(0) - x); };

// Returns the sum of the codes.
int32_t round_head(const KvHead& head, const float* values, Floats factor, int8_t* codes) {
  int32_t sum = 0;
  for (int at = 0; at < head.padded_size; at += kLanes) {
    sum += store_codes(codes + at, load(values + at) * factor);
  }
  return sum;
}

struct BlockOfHead {
  int8_t* keys;
  float* key_scales;
  float* value_exponents;
  int8_t* values;
};

BlockOfHead block_of(const KvHead& head, int block) {
  auto* keys = reinterpret_cast<int8_t*>(head.blocks[block] + head.offset);
  auto* scales = reinterpret_cast<float*>(keys + kBlockTokens * head.padded_size);
  return {keys, scales, scales + kBlockTokens,
          reinterpret_cast<int8_t*>(scales + 2 * kBlockTokens)};
}

// The two factors of a query's scores, and the sum that cancels the keys' offset.
struct Scoring {
  const Q8Scratch* work;
  const float* key_scales;  // which the values' exponents follow
  float* scores;

  KAPITSA_INLINE Words start(int query) const { return splat_word(work->query_start[query]); }
  static KAPITSA_INLINE Words add(Words sums, Words query, Words keys) {
    return add_products(sums, keys, query);
  }
  KAPITSA_INLINE void finish(int query, int vector, Floats sums) const {
    const int at = vector * kLanes;
    store(scores + query * 2 * kBlockTokens + at,
          fma(sums * load(key_scales + at), splat(work->query_scale[query]),
              load(key_scales + kBlockTokens + at)));
  }
};

struct Summing {
  const float* factors;  // a vector apart
  float* parts;
  ptrdiff_t stride;

  static KAPITSA_INLINE Words start(int /*query*/) { return splat_word(0); }
  static KAPITSA_INLINE Words add(Words sums, Words weights, Words values) {
    return add_products(sums, weights, values);
  }
  KAPITSA_INLINE void finish(int query, int vector, Floats sums) const {
    float* out = parts + query * stride + vector * kLanes;
    store(out, fma(sums, splat(factors[query * kLanes]), load(out)));
  }
};

// These two take a query's scores in position order, for the block at this place in its split.
KAPITSA_INLINE void find_level(Q8Scratch& work, int at, int query) {
  const float* scores = work.scores[query];
  work.levels[query][at] =
      max_of_lanes(max(max(load(scores), load(scores + kLanes)),
                       max(load(scores + 2 * kLanes), load(scores + 3 * kLanes))));
}

KAPITSA_INLINE void round_weights(Q8Scratch& work, int at, int query, const float* inverses) {
  const Floats level = splat(work.levels[query][at]);
  Floats weights[kBlockVectors];
  Floats total = splat(0);
  KAPITSA_UNROLL
  for (int v = 0; v < kBlockVectors; ++v) {
    weights[v] = power_of_two(load(work.scores[query] + v * kLanes) - level, kLargestWeight);
    total = fma(weights[v], load(inverses + v * kLanes), total);
  }
  store(work.totals[at][query], total);
  store_bytes(work.weights[at][query], weights);
}

// One task's way through a split.
class Split {
 public:
  Split(const Q8Task& task, int split)
      : task_(task),
        work_(*task.work),
        first_(greater(task.first / kBlockTokens, split * kSplitBlocks)),
        end_(lesser((task.end + kBlockTokens - 1) / kBlockTokens, (split + 1) * kSplitBlocks)) {}

  void attend(float* parts) {
    for (int query = 0; query < task_.count; ++query) {
      store(work_.levels[query], splat(kLowest));
      shared_first_ = greater(shared_first_, task_.queries[query].first);
      shared_end_ = lesser(shared_end_, task_.queries[query].end);
    }
    for (int block = first_; block < end_; ++block) weigh(block);
    for (int query = 0; query < task_.count; ++query) level(query, parts + query * stride());
    for (int block = first_; block < end_; ++block) add_values(block, parts);
  }

 private:
  static constexpr int kSpill = kSplitBlocks;

  ptrdiff_t stride() const { return task_.head.padded_size + kLanes; }

  // Whether each of the block's positions is in the slot of its number, as far as any query sees.
  bool in_order(int block) const {
    return task_.tree == nullptr || (block + 1) * kBlockTokens <= task_.history + 1;
  }

  // How many of a tree's slots lie after this block and yet may hold positions in it.
  int spill(int block) const {
    if (in_order(block) || block != task_.history / kBlockTokens) return 0;
    return greater(0, task_.slots - (block + 1) * kBlockTokens);
  }

  // Scores the block's slots, and gives the inverse of their values' scales.
  void score(int block, int half, float* inverses) const {
    const int turn = block - first_;
    const int8_t* far = read_in(turn + far_turns());
    const BlockOfHead stored = block_of(task_.head, block + half);
    for (int at = 0; at < 2 * kBlockTokens; at += kLanes) {
      __builtin_prefetch(far + kBlockTokens * task_.head.padded_size + sizeof(float) * at);
    }
    byte_product({.rows = task_.count,
                  .vectors = kBlockVectors,
                  .left_stride = task_.head.padded_size,
                  .stretches = {{task_.codes, stored.keys, task_.head.padded_size / 4},
                                {task_.codes, stored.keys, 0}},
                  .near = read_in(turn + 1),
                  .far = far},
                 Scoring{&work_, stored.key_scales, work_.scores[0] + half * kBlockTokens});
    for (int at = 0; at < kBlockTokens; at += kLanes) {
      store(inverses + half * kBlockTokens + at,
            power_of_two(splat(0) - load(stored.value_exponents + at)));
    }
  }

  // What is read so many turns after the first block's keys: the split's keys, then its values, and
  // then the keys of the next split or else of the next head.
  const int8_t* read_in(int turn) const {
    const int blocks = end_ - first_;
    if (turn < blocks) return block_of(task_.head, first_ + turn).keys;
    if (turn < 2 * blocks) return block_of(task_.head, first_ + turn - blocks).values;
    const int next = first_ + turn - blocks;
    if (next * kBlockTokens < task_.end) return block_of(task_.head, next).keys;
    const int again = lesser(task_.first / kBlockTokens + next - end_, end_ - 1);
    return block_of(task_.head, again).values + kBlockTokens * task_.head.padded_size;
  }

  // One band of queries is through a block so soon that more requests would only queue.
  int far_turns() const { return task_.count > kTileRows ? 2 : 1; }

  // Each of the two loops has a short chain of dependent steps, so that many queries overlap.
  void weigh(int block) const {
    float inverses[2 * kBlockTokens];
    score(block, 0, inverses);
    if (spill(block) > 0) score(block, 1, inverses);

    const int start = block * kBlockTokens;
    if (!in_order(block) || start < shared_first_ || start + kBlockTokens > shared_end_) {
      for (int query = 0; query < task_.count; ++query) weigh_edge(block, query, inverses);
      return;
    }
    const int count = task_.count;
    Q8Scratch& work = work_;
    const int at = block - first_;
    for (int query = 0; query < count; ++query) find_level(work, at, query);
    for (int query = 0; query < count; ++query) round_weights(work, at, query, inverses);
  }

  // Calls visit(place, slot) for the query's ancestors in this block, both counted from its start.
  template <typename Visit>
  void each_ancestor(int block, int query, Visit visit) const {
    const int anchor = task_.history - block * kBlockTokens;
    uint64_t rest = task_.tree->mask[task_.queries[query].row];
    for (int place = anchor; rest != 0 && place < kBlockTokens; rest &= rest - 1, ++place) {
      if (place >= 0) visit(place, anchor + __builtin_ctzll(rest));
    }
  }

  // For a block that the query sees only in part, or that holds a tree. Slots that it does not see
  // may hold anything.
  void weigh_edge(int block, int query, const float* by_slot) const {
    const int first = greater(task_.queries[query].first - block * kBlockTokens, 0);
    const int end = lesser(task_.queries[query].end - block * kBlockTokens, kBlockTokens);
    int8_t* weights = work_.weights[block - first_][query];
    int8_t* spilled = work_.weights[kSpill][query];
    if (spill(block) > 0) std::memset(spilled, 0, kBlockTokens);
    if (first >= end) {
      std::memset(weights, 0, kBlockTokens);
      store(work_.totals[block - first_][query], splat(0));
      return;
    }
    float* scores = work_.scores[query];
    float inverses[kBlockTokens];
    std::memcpy(inverses, by_slot, sizeof inverses);
    if (!in_order(block)) {
      each_ancestor(block, query, [&](int place, int slot) {
        scores[place] = scores[slot];
        inverses[place] = by_slot[slot];
      });
    }
    const auto hide = [&](int from, int to) {
      for (int at = from; at < to; ++at) scores[at] = kLowest;
      for (int at = from; at < to; ++at) inverses[at] = 0;
    };
    hide(0, first);
    hide(end, kBlockTokens);
    find_level(work_, block - first_, query);
    round_weights(work_, block - first_, query, inverses);
    if (in_order(block)) return;

    int8_t by_place[kBlockTokens];
    std::memcpy(by_place, weights, kBlockTokens);
    const int anchor = greater(task_.history - block * kBlockTokens, 0);
    std::memset(weights + anchor, 0, kBlockTokens - anchor);
    each_ancestor(block, query, [&](int place, int slot) {
      (slot < kBlockTokens ? weights : spilled)[slot % kBlockTokens] = by_place[place];
    });
  }

  // Turns the blocks' highest scores into factors under the split's, and starts the query's part.
  void level(int query, float* part) const {
    float* levels = work_.levels[query];
    const float highest = max_of_lanes(load(levels));
    store(levels, power_of_two(load(levels) - splat(highest)));
    Floats total = splat(0);
    for (int at = 0; at < end_ - first_; ++at) {
      total = fma(load(work_.totals[at][query]), splat(levels[at]), total);
    }
    const int size = task_.head.padded_size;
    for (int at = 0; at < size; at += kLanes) store(part + at, splat(0));
    part[size] = highest;
    part[size + 1] = sum_of_lanes(total);
  }

  void add_values(int block, float* parts) const {
    const int used = lesser(task_.slots - block * kBlockTokens, kBlockTokens);
    const int spilled = spill(block);
    const int turn = (end_ - first_) + (block - first_);
    byte_product({.rows = task_.count,
                  .vectors = task_.head.padded_size / kLanes,
                  .left_stride = kBlockTokens,
                  .stretches = {{work_.weights[block - first_][0],
                                 block_of(task_.head, block).values, (used + 3) / 4},
                                {work_.weights[kSpill][0],
                                 block_of(task_.head, spilled > 0 ? block + 1 : block).values,
                                 (spilled + 3) / 4}},
                  .near = read_in(turn + 1),
                  .far = read_in(turn + far_turns())},
                 Summing{work_.levels[0] + (block - first_), parts, stride()});
  }

  const Q8Task& task_;
  Q8Scratch& work_;
  int first_;  // these two are blocks
  int end_;
  int shared_first_ = 0;  // the positions that every query sees
  int shared_end_ = task_.end;
};

}  // namespace

void store_kv_q8(const KvHead& head, int slot, float* key, float* value, int8_t* codes) {
  const BlockOfHead block = block_of(head, slot / kBlockTokens);
  const int place = slot % kBlockTokens;
  const float scale = spread(head, key, kAbsolute) / kLargestCode;
  block.key_scales[place] = scale;
  round_head(head, key, splat(1 / scale), codes);
  for (int at = 0; at < head.padded_size; at += 4) {
    uint32_t four = 0;
    std::memcpy(&four, codes + at, sizeof four);
    four ^= 0x01010101U * kUnsignedOffset;
    std::memcpy(block.keys + at * kBlockTokens + 4 * place, &four, sizeof four);
  }

  const float largest = spread(head, value, kAbsolute);
  const float exponent = log2_from_above(largest / kLargestCode) + 0 * largest;
  block.value_exponents[place] = exponent;
  round_head(head, value, power_of_two(splat(-exponent)), codes);
  int8_t* values = block.values + place / 4 * 4 * head.padded_size + place % 4;
  for (int at = 0, size = head.padded_size; at < size; ++at) values[4 * at] = codes[at];
}

// Without VNNI, x86 adds the products of two neighbours in 16 bits. They fit if each pair of a
// query's codes comes to at most 128, of either sign.
void round_query(const Q8Task& task, int query, float* values, float scale) {
  const KvHead& head = task.head;
  const float step =
      spread(head, values,
             [](Floats x) { return max(kAbsolute(x), kAbsolute(x + swap_lanes<1>(x))); }) /
      kLargestCode;
  const int32_t sum =
      round_head(head, values, splat(1 / step), task.codes + query * head.padded_size);
  task.work->query_start[query] = -kUnsignedOffset * sum;
  task.work->query_scale[query] =
      step * scale * kBitsPerNat / static_cast<float>(transform_size(head));
}

void attend_split(const Q8Task& task, int split, float* parts) { Split(task, split).attend(parts); }

void fold_part(const float* later, int size, float* part) {
  const float highest = later[size] > part[size] ? later[size] : part[size];
  const Floats earlier_factor = power_of_two(splat(part[size] - highest));
  const Floats later_factor = power_of_two(splat(later[size] - highest));
  const auto folded = [&](Floats earlier, Floats added) {
    return fma(added, later_factor, earlier * earlier_factor);
  };
  for (int at = 0; at < size; at += kLanes) {
    store(part + at, folded(load(part + at), load(later + at)));
  }
  store(part + size + 1, folded(splat(part[size + 1]), splat(later[size + 1])), 1);
  part[size] = highest;
}

void finish_part(const KvHead& head, float* part, const float* sink, float* out) {
  const int size = head.padded_size;
  Floats total = splat(part[size + 1]);
  if (sink != nullptr) {
    const Floats above = min(splat(*sink * kBitsPerNat - part[size]), splat(80));
    total = total + power_of_two(above, kLargestWeight);
  }
  transform(head, part);
  const Floats factor = splat(1 / static_cast<float>(transform_size(head))) / total;
  for (int at = 0; at < head.size; at += kLanes) {
    store(out + at, load(part + at) * factor, head.size - at);
  }
}

}  // namespace kapitsa::cpu::KAPITSA_ISA
