// Attention and the KV cache.
#include <cstring>
#include <utility>

#include "backend/cpu/cpu_backend.h"
#include "operands.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

// The deviation of rounding to 127 steps: as a part of the largest value, and of the RMS if the
// largest is four times that.
constexpr double kWeightNoise = 0.29 / 127;
constexpr double kByteNoise = 4 * kWeightNoise;

struct HeadLayout {
  int heads;
  int kv_heads;
  int size;
  int rotary_size;
  bool normed;
  bool sinks = false;
};

// One sequence's cache in a backend, beside a list of the same keys and values in doubles.
class AttentionCheck {
 public:
  AttentionCheck(Backend& backend, KvType type, HeadLayout layout, int seed)
      : backend_(backend),
        layout_(layout),
        shape_{2, layout.kv_heads, layout.size, type},
        random_(seed),
        gain_(random_.floats(layout.size, 1.5F)),
        sinks_(random_.floats(layout.heads, 3)) {
    for (int block = 0; block < 10; ++block) {
      blocks_.push_back(
          buffers_.emplace_back(backend.allocate(backend.kv_block_bytes(shape_))).get());
      std::memset(blocks_.back(), 0xFF, backend.kv_block_bytes(shape_));  // stale slots are NaNs
    }
  }

  void chain(int count, Visibility visibility = {}) {
    visibility_ = visibility;
    pass({.blocks = blocks_, .history = history_, .count = count});
    visibility_ = {};
    history_ += count;
  }

  // As a sliding layer does. No later pass may look further back.
  void drop_unseen_blocks(int window) {
    std::fill_n(blocks_.begin(), first_visible(history_, window) / kBlockTokens, nullptr);
  }

  // Runs a random tree in two passes, and commits the path to its last row.
  void tree(int rows, int window = 0) {
    visibility_.window = window;
    const KfTree tree = random_.tree(rows, 1);
    const int split = random_.below(rows);
    if (split > 0) pass({blocks_, history_, &tree, 0, split});
    pass({blocks_, history_, &tree, split, rows - split});
    visibility_ = {};

    const KfPath path = path_to(tree, rows - 1);
    backend_.compact_kv(shape_, blocks_, plan_compaction(path, history_));
    for (int depth = 0; depth < path.length; ++depth) {
      slots_[history_ + depth] = slots_[history_ + path.row[depth]];
    }
    history_ += path.length;
    slots_.resize(history_);
  }

 private:
  struct Head {
    Vector key;
    Vector value;
    double key_length;
  };

  Vector rotated(const Table& table, const Table& turns, int row, int head) const {
    Vector x = table.part(row, head * layout_.size, layout_.size);
    if (layout_.normed) x = normed(x, gain_.data());
    const int pairs = layout_.rotary_size / 2;
    for (int i = 0; i < pairs; ++i) {
      const double cosine = turns.at(row, i);
      const double sine = turns.at(row, pairs + i);
      const double first = x[i];
      x[i] = first * cosine - x[pairs + i] * sine;
      x[pairs + i] = x[pairs + i] * cosine + first * sine;
    }
    return x;
  }

  Table random_turns(int rows) {
    std::vector<float> turns;
    for (int row = 0; row < rows; ++row) {
      const std::vector<float> angles = random_.floats(layout_.rotary_size / 2, 3);
      for (const float angle : angles) turns.push_back(std::cos(angle));
      for (const float angle : angles) turns.push_back(std::sin(angle));
    }
    return {turns, layout_.rotary_size};
  }

  void pass(const Segment& segment) {
    const int size = layout_.size;
    Table queries = random_table(random_, segment.count, layout_.heads * size, 2);
    Table keys = random_table(random_, segment.count, layout_.kv_heads * size);
    Table values = random_table(random_, segment.count, layout_.kv_heads * size);
    Table out = random_table(random_, segment.count, layout_.heads * size);
    Table turns = random_turns(segment.count);
    for (int row = 0; row < segment.count; ++row) {
      std::vector<Head>& slot = slots_.emplace_back();
      for (int head = 0; head < layout_.kv_heads; ++head) {
        const Vector key = rotated(keys, turns, row, head);
        slot.push_back({key, values.part(row, head * size, size), std::sqrt(dot(key, key))});
      }
    }

    const KvLayer layer = {shape_,        1,
                           {&segment, 1}, visibility_,
                           std::nullopt,  layout_.sinks ? sinks_.data() : nullptr};
    const Rotary rotary = {layout_.normed ? gain_.data() : nullptr, kEpsilon, turns.rows()};
    backend_.store_kv(layer, keys.rows(), values.rows(), rotary);
    backend_.store_kv({shape_, 0, {&segment, 1}}, values.rows(), keys.rows(), rotary);  // a decoy
    backend_.attend(layer, queries.rows(), rotary, out.rows());
    backend_.finish();
    for (int row = 0; row < segment.count; ++row) {
      for (int head = 0; head < layout_.heads; ++head) {
        compare(out.part(row, head * size, size), rotated(queries, turns, row, head),
                visible(segment, segment.first + row, head / (layout_.heads / layout_.kv_heads)),
                layout_.sinks ? std::exp(double{sinks_.data()[head]}) : 0);
      }
    }
    CHECK(out.intact(), "head size ", size);
  }

  std::vector<const Head*> visible(const Segment& segment, int row, int kv_head) const {
    std::vector<const Head*> heads;
    const int own = segment.position(row);
    const auto add = [&](int slot) {
      const int position = slot < history_ ? slot : segment.position(slot - history_);
      if (visibility_.window == 0 || std::abs(position - own) < visibility_.window) {
        heads.push_back(&slots_[slot][kv_head]);
      }
    };
    if (visibility_.bidirectional) row = segment.count - 1;
    for (; row >= 0; row = segment.tree != nullptr ? segment.tree->parent[row] : row - 1) {
      add(history_ + row);
    }
    for (int slot = 0; slot < history_; ++slot) add(slot);
    return heads;
  }

  // Rounding a key to halves moves its score by at most kHalfRounding * |query| * |key|, and the
  // norms, turns and products in floats add a little. Scores within d move a softmax weight by a
  // factor of at most exp(2d). Values are halves too, and both sums round once per position.
  // The worst case of bytes would let anything pass, so they get six standard deviations.
  void compare(const Vector& actual, const Vector& query, const std::vector<const Head*>& heads,
               double sink) const {
    const int size = layout_.size;
    const double scale = 1 / std::sqrt(size);
    Vector sums(size);
    Vector magnitudes(size);
    double total = sink;
    double longest = 0;
    double spread = 0;  // the sum of the squares of the weighted values
    double heaviest = 0;
    for (const Head* head : heads) {
      const double weight = std::exp(dot(query, head->key) * scale);
      total += weight;
      longest = std::max(longest, head->key_length);
      const double squares = weight * weight * dot(head->value, head->value) / size;
      spread += squares;
      heaviest = std::max(heaviest, squares);
      for (int i = 0; i < size; ++i) {
        sums[i] += weight * head->value[i];
        magnitudes[i] += weight * std::abs(head->value[i]);
      }
    }
    const double drift = (kHalfRounding + (2 * size + 24) * kRounding) * scale * longest *
                         std::sqrt(dot(query, query));
    const double error =
        std::expm1(2 * drift) + kHalfRounding + 2 * (count_of(heads) + kExpRoundings) * kRounding;
    const double score_noise =
        kByteNoise * scale * longest * std::sqrt(2 * dot(query, query) / size);
    const double variance = spread * (score_noise * score_noise + kByteNoise * kByteNoise) +
                            heaviest * count_of(heads) * kWeightNoise * kWeightNoise;
    const double noise = shape_.type == KvType::kQ8 ? 6 * std::sqrt(variance) : 0;
    for (int i = 0; i < size; ++i) {
      CHECK_NEAR(actual[i], sums[i] / total, (error * magnitudes[i] + noise) / total + kRounding,
                 "head size ", size, " history ", history_, " positions ", heads.size());
    }
  }

  Backend& backend_;
  HeadLayout layout_;
  KvShape shape_;
  Random random_;
  Operand<float> gain_;
  Operand<float> sinks_;
  std::vector<Buffer> buffers_;
  std::vector<std::byte*> blocks_;
  std::vector<std::vector<Head>> slots_;
  int history_ = 0;
  Visibility visibility_;
};

void for_each_cache(const std::function<void(Backend&, KvType)>& body) {
  for (const KvType type : {KvType::kF16, KvType::kQ8}) {
    for_each_backend([&](Backend& backend) { body(backend, type); });
  }
}

TEST(attention_over_chains_trees_and_compacted_paths_matches_the_reference) {
  constexpr HeadLayout kLayouts[] = {
      {1, 1, 2, 2, false}, {6, 2, 10, 6, true}, {2, 2, 16, 16, false}, {1, 1, 116, 100, true}};
  for_each_cache([&](Backend& backend, KvType type) {
    for (const HeadLayout& layout : kLayouts) {
      AttentionCheck sequence(backend, type, layout, layout.size);
      sequence.tree(9);  // without any history
      sequence.chain(1);
      sequence.chain(35);
      sequence.tree(64);  // across the edge of a block
      sequence.tree(1);
      sequence.chain(layout.size < 16 ? 70 : 3);
      sequence.tree(17);
    }
  });
}

TEST(attention_over_long_histories_and_within_windows_matches_the_reference) {
  for_each_cache([](Backend& backend, KvType type) {
    AttentionCheck sequence(backend, type, {3, 1, 6, 4, true}, 1);
    sequence.chain(250);
    sequence.tree(30);  // across the edge of Metal's first split
    sequence.chain(9, {.bidirectional = true});
    sequence.chain(21, {.window = 4});
    sequence.chain(7, {.window = 3, .bidirectional = true});
    sequence.chain(5, {.window = 70});
    sequence.chain(210);
    sequence.tree(40);  // across the edge of the CPU's first split
    sequence.chain(30);
    sequence.tree(3, 20);
    AttentionCheck wide(backend, type, {2, 1, 250, 64, true}, 2);
    wide.chain(17);
    wide.tree(6);
  });
}

TEST(attention_with_sinks_slides_by_position_and_reads_no_dropped_block) {
  for_each_cache([](Backend& backend, KvType type) {
    AttentionCheck sequence(backend, type, {2, 1, 6, 4, false, true}, 1);
    sequence.tree(20, 2);  // deeper than the window
    sequence.chain(230, {.window = 70});
    sequence.drop_unseen_blocks(70);
    sequence.tree(30, 70);  // across the edge of Metal's first split
    sequence.chain(40, {.window = 70});
    sequence.drop_unseen_blocks(3);
    sequence.tree(20, 3);
    AttentionCheck widest(backend, type, {2, 1, 512, 128, true, true}, 2);
    widest.chain(18, {.window = 9});
    widest.tree(5);
  });
}

// Many sequences verify the same tree in one pass, each with a history one longer than the last.
// Then each decodes one path plainly.
void check_batch_of_trees(Backend& backend, KvType type, int window) {
  const KvShape shape = {1, 1, 8, type};
  constexpr int kSequences = 18;
  constexpr int kRows = 12;
  constexpr int kShortest = 497;
  Random random(3);
  const KfTree tree = random.tree(kRows, 1);
  const auto table = [&](int width) { return random_table(random, 516, width, 2); };
  Table keys = table(8), values = table(8), queries = table(24), turns = table(4);
  Table together = table(24), alone = table(24);
  const auto run = [&](std::span<const Segment> segments, int first, int count, Table* out) {
    const Rotary rotary = {nullptr, 0, turns.rows(first, count)};
    const KvLayer layer = {
        shape, 0, segments, {window}, std::nullopt, window > 0 ? keys.rows().data : nullptr};
    backend.store_kv(layer, keys.rows(first, count), values.rows(first, count), rotary);
    if (out != nullptr) {
      backend.attend(layer, queries.rows(first, count), rotary, out->rows(first, count));
    }
  };

  std::vector<Buffer> buffers;
  std::vector<std::vector<std::byte*>> blocks(kSequences);
  std::vector<Segment> segments;
  for (int index = 0; index < kSequences; ++index) {
    while (blocks[index].size() < 9) {
      buffers.push_back(backend.allocate(backend.kv_block_bytes(shape)));
      blocks[index].push_back(buffers.back().get());
    }
    const Segment prompt = {.blocks = blocks[index], .count = kShortest + index};
    run({&prompt, 1}, 0, prompt.count, nullptr);
    segments.push_back({blocks[index], prompt.count, &tree, 0, kRows});
  }
  run(segments, 0, kSequences * kRows, &together);

  for (int index = 0; index < kSequences; ++index) {
    const KfPath path = path_to(tree, kRows - 1 - index % 4);
    for (int depth = 0; depth < path.length; ++depth) {
      const Segment plain = {blocks[index], kShortest + index + depth, nullptr, 0, 1};
      const int row = index * kRows + path.row[depth];
      run({&plain, 1}, row, 1, &alone);
      backend.finish();
      CHECK(alone.part(row, 0, 24) == together.part(row, 0, 24), "sequence ", index, " row ",
            path.row[depth]);
    }
  }
}

TEST(attention_gives_a_row_the_same_bits_in_a_batch_of_trees_as_alone) {
  for_each_cache([](Backend& backend, KvType type) {
    for (const int window : {0, 3}) check_batch_of_trees(backend, type, window);
  });
}

// Threads divide a few queries by split, and many by run.
TEST(attention_gives_the_same_bits_on_any_threads_and_instruction_set) {
  for (const KvType type : {KvType::kF16, KvType::kQ8}) {
    const KvShape shape = {1, 2, 32, type};
    constexpr int kHistory = 1530;
    constexpr int kRows = 40;
    Random random(5);
    std::vector<float> stored = random.floats((kHistory + kRows) * 64, 2);
    std::vector<float> queries = random.floats(kRows * 128, 2);
    const auto attend = [&](std::string_view isa, int threads, int chunk) {
      const auto backend = cpu::make_backend(threads, isa);
      std::vector<Buffer> buffers(ceil_div(kHistory + kRows, kBlockTokens));
      std::vector<std::byte*> blocks;
      blocks.reserve(buffers.size());
      for (Buffer& buffer : buffers)
        blocks.push_back((buffer = backend->allocate_kv_block(shape)).get());
      const Segment all = {.blocks = blocks, .count = kHistory + kRows};
      const Rows rows = {stored.data(), all.count, 64};
      backend->store_kv({shape, 0, {&all, 1}}, rows, rows, {});
      std::vector<float> out(queries.size());
      for (int row = 0; row < kRows; row += chunk) {
        const Segment segment = {.blocks = blocks, .history = kHistory + row, .count = chunk};
        backend->attend({shape, 0, {&segment, 1}}, {&queries[row * 128L], chunk, 128}, {},
                        {&out[row * 128L], chunk, 128});
      }
      return out;
    };
    std::vector<float> fused;
    for_each_isa([&](std::string_view isa) {
      const std::vector<float> plain = attend(isa, 1, 1);
      CHECK(attend(isa, 5, 4) == plain && attend(isa, 3, kRows) == plain, "by threads");
      if (fused.empty()) fused = plain;
      CHECK(isa == "portable" || plain == fused, "by instruction set");
    });
  }
}

// A sequence in chunks of 1, 5 and 40 rows. The tasks that attend store a small chunk themselves.
std::vector<float> attend_in_chunks(KvType type, int history, int threads, bool in_one_call) {
  const KvShape shape = {1, 3, 24, type};
  constexpr int kRows = 46;
  const auto backend = cpu::make_backend(threads, "");
  Random random(6);
  std::vector<float> keys = random.floats((history + kRows) * 72);
  std::vector<float> values = random.floats((history + kRows) * 72);
  std::vector<float> queries = random.floats((history + kRows) * 144);
  std::vector<float> out(size_t{kRows} * 512);
  std::vector<float> mixed(size_t{kRows} * 144);
  const auto matrix = Weights(random, {DType::kQ8, 512, 144}).load(*backend);
  std::vector<Buffer> buffers;
  std::vector<std::byte*> blocks;
  while (count_of(blocks) * kBlockTokens < history + kRows) {
    blocks.push_back(buffers.emplace_back(backend->allocate_kv_block(shape)).get());
  }
  Segment segment = {.blocks = blocks, .count = history};
  const KvLayer layer = {shape, 0, {&segment, 1}};
  backend->store_kv(layer, {keys.data(), history, 72}, {values.data(), history, 72}, {});
  for (const int count : {1, 5, 40}) {
    const int first = segment.history += std::exchange(segment.count, count);
    const AttentionInputs in = {.keys = {&keys[first * 72L], count, 72},
                                .values = {&values[first * 72L], count, 72},
                                .queries = {&queries[first * 144L], count, 144}};
    const Rows own = {&mixed[(first - history) * 144L], count, 144};
    const Projection product = {
        matrix.get(), nullptr, {&out[(first - history) * 512L], count, 512}};
    if (in_one_call) {
      backend->attend_and_project(layer, in, own, product);
    } else {
      backend->Backend::store_and_attend(layer, in, own);
      backend->project(own, {&product, 1});
    }
  }
  out.insert(out.end(), mixed.begin(), mixed.end());
  return out;
}

TEST(storing_attending_and_projecting_in_one_call_gives_the_bits_of_three) {
  for (const KvType type : {KvType::kF16, KvType::kQ8}) {
    for (const int history : {61, 1100}) {
      const std::vector<float> expected = attend_in_chunks(type, history, 1, false);
      for (const int threads : {1, 2, 3, 16}) {
        CHECK(attend_in_chunks(type, history, threads, true) == expected, history, " tokens on ",
              threads, " threads");
      }
    }
  }
}

}  // namespace
}  // namespace kapitsa::testing
