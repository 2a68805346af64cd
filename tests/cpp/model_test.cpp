// The exactness contract on small random models.
#include <algorithm>
#include <bit>

#include "backend/cpu/cpu_backend.h"
#include "model/builder.h"
#include "model/decoder.h"
#include "random_model.h"
#include "weights.h"

namespace kapitsa::testing {
namespace {

constexpr int kVocabulary = RandomModelFile::kVocabulary;

std::vector<RandomModelFile::Recipe> recipes() {
  return {
      {{DType::kF32}}, {{DType::kF16}},       {{DType::kBF16}},     {{DType::kQ8}},
      {{DType::kQ4}},  {{DType::kF32}, true}, {{DType::kQ4}, true}, {weight_types(), true, 256}};
}

struct Runner {
  Runner(const RandomModelFile& file, int threads, std::string_view isa)
      : backend(cpu::make_backend(threads, isa)),
        decoder(load_model(NativeFile(file.path()), *backend), backend),
        pool(backend, decoder.model().kv_groups) {}

  SequenceCache read(std::span<const Token> tokens, int chunk) {
    SequenceCache cache(pool, decoder.model().recurrent_bytes);
    while (cache.length() < count_of(tokens)) {
      const int count = std::min(chunk, count_of(tokens) - cache.length());
      decoder.forward(cache.chain(count), tokens.subspan(cache.length(), count), 0);
      cache.commit_chain(count);
    }
    return cache;
  }

  std::shared_ptr<Backend> backend;
  Decoder decoder;
  KvPool pool;
};

using Bits = std::vector<uint32_t>;

Bits bits_of(std::span<const float> logits) {
  Bits bits;
  for (const float logit : logits) {
    CHECK(std::isfinite(logit), logit);
    bits.push_back(std::bit_cast<uint32_t>(logit));
  }
  return bits;
}

std::vector<Token> random_tokens(Random& random, int count) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = random.below(kVocabulary);
  return tokens;
}

// Plain decoding, a token per pass. A copy has a recurrent state of its own, but shares its KV
// blocks: it overwrites the slots that an earlier copy added.
class Plain {
 public:
  explicit Plain(Runner& runner)
      : decoder_(&runner.decoder),
        kv_(runner.pool),
        state_(decoder_->model().recurrent_bytes.state) {}

  Bits feed(Token token) {
    Segment segment = kv_.chain(1);
    segment.recurrent.state = state_.data();
    const Logits logits = decoder_->forward(segment, {&token, 1}, 1);
    kv_.commit_chain(1);
    return bits_of(logits[0]);
  }

  bool holds_the_same_as(const SequenceCache& cache) const {
    return kv_.contents() == cache.kv().contents() &&
           std::ranges::equal(state_, cache.recurrent().bytes());
  }

 private:
  Decoder* decoder_;
  KvCache kv_;
  std::vector<std::byte> state_;
};

void decode_paths(Plain plain, const KfTree& tree, int row, std::vector<Bits>& logits) {
  logits[row] = plain.feed(tree.token[row]);
  for (int child = row + 1; child < tree.rows; ++child) {
    if (tree.parent[child] == row) decode_paths(plain, tree, child, logits);
  }
}

// Three runners that differ in threads and prompt chunks verify a series of trees, committing a
// path of each. A fourth decodes the same paths plainly.
void check_trees(const RandomModelFile& file, std::string_view isa, int history,
                 std::span<const int> sizes) {
  Random random(history);
  const std::vector<Token> prompt = random_tokens(random, history);
  Runner plain_runner(file, 1, isa);
  Plain plain(plain_runner);
  for (const Token token : prompt) plain.feed(token);
  Runner runners[] = {{file, 1, isa}, {file, 2, isa}, {file, 5, isa}};
  SequenceCache caches[] = {runners[0].read(prompt, 7), runners[1].read(prompt, history),
                            runners[2].read(prompt, 17)};

  for (const int rows : sizes) {
    const KfTree tree = random.tree(rows, kVocabulary);
    std::vector<Bits> expected(rows);
    decode_paths(plain, tree, 0, expected);
    CHECK(rows == 1 || expected[0] != expected[1], "the model ignores its input");

    const KfPath path = path_to(tree, random.below(rows));
    for (int index = 0; index < count_of(runners); ++index) {
      const Logits logits = runners[index].decoder.forward(caches[index].tree(tree), rows);
      for (int row = 0; row < rows; ++row) {
        CHECK(bits_of(logits[row]) == expected[row], file.name(), " row ", row, " of ", rows,
              " after ", caches[index].length(), " tokens on ", runners[index].backend->name());
      }
      caches[index].commit_path(path);
    }
    for (const int row : std::span(path.row).first(path.length)) plain.feed(tree.token[row]);
  }
  for (int index = 0; index < count_of(runners); ++index) {
    runners[index].decoder.flush(caches[index]);
    CHECK(plain.holds_the_same_as(caches[index]), file.name(), " on ",
          runners[index].backend->name());
  }
}

TEST(tree_rows_equal_plain_decoding_bit_for_bit) {
  for_each_isa([](std::string_view isa) {
    Random random(8);
    for (const auto& recipe : recipes()) {
      const int sizes[] = {2 + random.below(15), 64, 1, 17 + random.below(31)};
      check_trees(RandomModelFile(recipe), isa, 45 + random.below(15), sizes);
    }
  });
}

TEST(committing_any_row_leaves_the_state_of_plain_decoding) {
  const RandomModelFile file({{DType::kQ8}, true});
  Random random(10);
  KfTree tree = {};
  for (const int parent : {-1, 0, 0, 2, 1, 2, 5, 3, 6, 8, 0, 9})
    add_row(tree, random.below(kVocabulary), parent);
  for_each_isa([&](std::string_view isa) {
    Runner runner(file, 2, isa);
    for (int last = 0; last < tree.rows; ++last) {
      const std::vector<Token> prompt = random_tokens(random, last % 5);  // about the taps
      SequenceCache cache = runner.read(prompt, 5);
      runner.decoder.forward(cache.tree(tree), 0);
      const KfPath path = path_to(tree, last);
      cache.commit_path(path);
      runner.decoder.flush(cache);

      Plain plain(runner);
      for (const Token token : prompt) plain.feed(token);
      for (const int row : std::span(path.row).first(path.length)) plain.feed(tree.token[row]);
      CHECK(plain.holds_the_same_as(cache), "row ", last);
    }
  });
}

TEST(segments_in_one_pass_equal_passes_of_their_own) {
  for_each_isa([](std::string_view isa) {
    for (const auto& recipe : recipes()) {
      const RandomModelFile file(recipe);
      Runner runner(file, 3, isa);
      Random random(9);
      const KfTree wide = random.tree(13, kVocabulary);
      const KfTree single = random.tree(1, kVocabulary);
      const std::vector<Token> history = random_tokens(random, 20);
      std::vector<Token> tokens(wide.token, wide.token + wide.rows);
      for (const Token token : random_tokens(random, 19)) tokens.push_back(token);
      tokens.push_back(single.token[0]);

      const auto run = [&](size_t per_pass) {
        SequenceCache caches[] = {runner.read(history, 20), runner.read({}, 1),
                                  runner.read(std::span(history).last(3), 3)};
        runner.decoder.forward(caches[2].tree(wide), 0);
        caches[2].commit_path(path_to(wide, 12));  // which is still pending in the shared pass
        const Segment segments[] = {caches[0].tree(wide), caches[1].chain(19),
                                    caches[2].tree(single)};
        std::vector<Bits> rows;
        for (size_t first = 0; first < std::size(segments); first += per_pass) {
          const auto batch = std::span(segments).subspan(first, per_pass);
          int count = 0;
          for (const Segment& segment : batch) count += segment.count;
          const Logits logits =
              runner.decoder.forward(batch, std::span(tokens).subspan(rows.size(), count), count);
          for (int row = 0; row < count; ++row) rows.push_back(bits_of(logits[row]));
        }
        return rows;
      };
      CHECK(run(3) == run(1), file.name());
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
