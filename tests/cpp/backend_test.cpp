// Each backend operation against plain arithmetic in doubles.
//
// Tolerances count roundings: n of them in a row move a sum by at most n * kRounding times the sum
// of its terms' magnitudes.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <limits>
#include <numeric>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/isa.h"
#include "backend/cpu/thread_pool.h"
#include "base/half.h"
#include "harness.h"

namespace kapitsa::testing {
namespace {

constexpr double kRounding = 0x1p-24;
constexpr double kHalfRounding = 0x1p-11;
constexpr double kExpRoundings = 4;  // the kernels' exp is good to 2 ulp
constexpr float kEpsilon = 1e-5F;
constexpr int kWidths[] = {1, 7, 15, 16, 17, 33, 100, 2051};

using Vector = std::vector<double>;

// Rows followed by a guard, which shows a write past their end.
class Table {
 public:
  Table(std::vector<float> values, int width)
      : values_(std::move(values)), count_(count_of(values_) / width), width_(width) {
    values_.resize(values_.size() + kGuards, kGuard);
  }

  Rows rows() { return rows(0, count_); }
  Rows rows(int first, int count) { return {&values_[first * width_], count, width_}; }
  double at(int row, int column) const { return values_[row * width_ + column]; }
  Vector part(int row, int column, int count) const {
    const float* first = &values_[row * width_ + column];
    return {first, first + count};
  }
  bool intact() const {
    return std::count(values_.end() - kGuards, values_.end(), kGuard) == kGuards;
  }

 private:
  static constexpr int kGuards = 32;
  static constexpr float kGuard = 12345;

  std::vector<float> values_;
  int count_;
  int width_;
};

Table random_table(Random& random, int count, int width, float limit = 1) {
  return {random.floats(count * width, limit), width};
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Vector normed(Vector x, const float* gain) {
  const double scale = 1 / std::sqrt(dot(x, x) / count_of(x) + kEpsilon);
  for (int i = 0; i < count_of(x); ++i) x[i] *= scale * gain[i];
  return x;
}

// A random matrix in the canonical layout. Rows 0 and 1 hold only the lowest and the highest code.
class Weights {
 public:
  Weights(Random& random, MatrixShape shape)
      : shape_(shape),
        values_(shape.rows * shape.value_bytes_per_row()),
        scales_(shape.rows * shape.scale_bytes_per_row()) {
    if (is_quantized(shape.type)) {
      fill_floats(random, DType::kF16, scales_);
      for (std::byte& code : values_) code = static_cast<std::byte>(random.below(256));
      const bool q4 = shape.type == DType::kQ4;
      const int64_t bytes = shape.value_bytes_per_row();
      std::memset(values_.data(), q4 ? 0x00 : 0x80, bytes);
      if (shape.rows > 1) std::memset(&values_[bytes], q4 ? 0xFF : 0x7F, bytes);
    } else {
      fill_floats(random, shape.type, values_);
    }
    for (int row = 0; row < shape.rows; ++row) {
      Vector& weights = exact_.emplace_back();
      for (int column = 0; column < shape.cols; ++column) {
        weights.push_back(weight_at(shape.type, values_of(row), scales_of(row), column));
      }
    }
  }

  const Vector& operator[](int row) const { return exact_[row]; }

  std::unique_ptr<Matrix> load(Backend& backend) const {
    return backend.load_matrix(shape_, 1, [&](int first, int count, auto* values, auto* scales) {
      std::copy(values_of(first), values_of(first + count), values);
      std::copy(scales_of(first), scales_of(first + count), scales);
    });
  }

 private:
  static void fill_floats(Random& random, DType type, std::vector<std::byte>& bytes) {
    const size_t size = dtype_bits(type) / 8;
    for (size_t at = 0; at < bytes.size(); at += size) {
      const float value = random.between(-1, 1);
      auto bits = std::bit_cast<uint32_t>(value);
      if (type == DType::kBF16) bits >>= 16;
      if (type == DType::kF16) bits = float_to_half(value);
      std::memcpy(&bytes[at], &bits, size);
    }
  }

  const std::byte* values_of(int row) const {
    return values_.data() + row * shape_.value_bytes_per_row();
  }
  const std::byte* scales_of(int row) const {
    return scales_.data() + row * shape_.scale_bytes_per_row();
  }

  MatrixShape shape_;
  std::vector<std::byte> values_;
  std::vector<std::byte> scales_;
  std::vector<Vector> exact_;
};

// Activations whose rounding to 8 bits is known. Each group has a power of two for its step and a
// value of 127 steps. The first two rows hold only extreme codes, and the third starts with zeros.
struct Activations {
  Activations(Random& random, int rows, int width) {
    for (int row = 0; row < rows; ++row) {
      for (int first = 0; first < width; first += kGroup) {
        const float step = row == 2 && first == 0 ? 0 : std::ldexp(1.0F, -random.below(10));
        const int size = std::min(kGroup, width - first);
        const int extreme = random.below(size);
        for (int i = 0; i < size; ++i) {
          const bool full = row < 2 || i == extreme;
          const int code = full ? 127 - 254 * (row % 2) : random.below(253) - 126;
          rounded.push_back(step * code);
          exact.push_back(step * (code + (full ? 0 : random.between(-0.49F, 0.49F))));
        }
      }
    }
  }

  std::vector<float> exact;
  std::vector<float> rounded;
};

// Projects one input through all the shapes in one call. `variant` turns bias and accumulation on.
void check_projections(Backend& backend, const std::vector<MatrixShape>& shapes, int rows,
                       int variant) {
  Random random(rows);
  const int width = shapes[0].cols;
  const Activations input(random, rows, width);
  std::vector<Weights> weights;
  std::vector<std::unique_ptr<Matrix>> matrices;
  std::vector<std::vector<float>> biases;
  std::vector<Table> outputs;
  std::vector<Projection> projections;
  outputs.reserve(shapes.size());
  for (const MatrixShape& shape : shapes) {
    matrices.push_back(weights.emplace_back(random, shape).load(backend));
    biases.push_back(random.floats(shape.rows, 50));
    outputs.push_back(random_table(random, rows, shape.rows, 50));
    projections.push_back({matrices.back().get(), variant % 2 == 1 ? biases.back().data() : nullptr,
                           outputs.back().rows(), variant / 2 % 2 == 1});
    ++variant;
  }
  const std::vector<Table> before = outputs;
  backend.project(Table(input.exact, width).rows(), projections);
  backend.finish();

  for (int m = 0; m < count_of(shapes); ++m) {
    const bool quantized = is_quantized(shapes[m].type);
    const std::vector<float>& x = quantized ? input.rounded : input.exact;
    const int roundings = (quantized ? shapes[m].groups() + 1 : width) + 2;
    for (int row = 0; row < rows; ++row) {
      for (int out = 0; out < shapes[m].rows; ++out) {
        const double bias = projections[m].bias != nullptr ? biases[m][out] : 0;
        const double old = projections[m].accumulate ? before[m].at(row, out) : 0;
        double sum = bias + old;
        double magnitude = std::abs(bias) + std::abs(old);
        for (int i = 0; i < width; ++i) {
          const double term = weights[m][out][i] * x[row * width + i];
          sum += term;
          magnitude += std::abs(term);
        }
        CHECK_NEAR(outputs[m].at(row, out), sum, roundings * kRounding * magnitude,
                   dtype_name(shapes[m].type), " width ", width, " row ", row, " of ", rows,
                   " output ", out);
      }
    }
    CHECK(outputs[m].intact(), dtype_name(shapes[m].type), " rows ", rows);
  }
}

TEST(products_match_the_reference_at_every_row_count) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(2, isa);
    std::vector<MatrixShape> shapes;
    for (const DType type : kWeightTypes) shapes.push_back({type, 35, 75});
    for (int rows = 1; rows <= 17; ++rows) check_projections(*backend, shapes, rows, rows);
    check_projections(*backend, shapes, 51, 0);
  });
}

TEST(products_match_the_reference_at_awkward_shapes) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(3, isa);
    int variant = 0;
    for (const DType type : kWeightTypes) {
      for (const auto& [outputs, width] : {std::pair{1, 1}, {16, 32}, {81, 17}, {32, 301}}) {
        check_projections(*backend, {{type, outputs, width}}, 5, variant++);
      }
      check_projections(*backend, {{type, 3, 500}}, 18, variant++);  // threads share the rounding
    }
  });
}

TEST(embedding_returns_the_stored_rows) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(2, isa);
    Random random(1);
    for (const DType type : kWeightTypes) {
      const int rows = type == DType::kF32 ? 900 : 70;  // 900 rows are loaded in several slices
      const Weights weights(random, {type, rows, 77});
      const std::array<Token, 7> tokens = {0, rows - 1, 1, 31, 32, 48, 0};
      Table out = random_table(random, count_of(tokens), 77);
      backend->embed(*weights.load(*backend), tokens, out.rows());
      backend->finish();
      for (int row = 0; row < count_of(tokens); ++row) {
        CHECK(out.part(row, 0, 77) == weights[tokens[row]], dtype_name(type), " row ", row);
      }
      CHECK(out.intact(), dtype_name(type));
    }
  });
}

TEST(rms_norm_matches_the_reference) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(2, isa);
    Random random(2);
    for (const int width : kWidths) {
      for (const float size : {1e-3F, 300.0F}) {  // epsilon dominates, and is negligible
        Table in = random_table(random, 5, width, size);
        Table out = random_table(random, 5, width);
        const std::vector<float> gain = random.floats(width, 2);
        backend->rms_norm(in.rows(), gain.data(), kEpsilon, out.rows());
        backend->finish();
        // The root halves the error of the sum, the mean and epsilon; four roundings follow.
        const double error = ((width + 2) / 2.0 + 4) * kRounding;
        for (int row = 0; row < 5; ++row) {
          const Vector expected = normed(in.part(row, 0, width), gain.data());
          for (int i = 0; i < width; ++i) {
            CHECK_NEAR(out.at(row, i), expected[i], error * std::abs(expected[i]), "width ", width);
          }
        }
        CHECK(out.intact(), "width ", width);
      }
    }
  });
}

TEST(swiglu_matches_the_reference) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(2, isa);
    Random random(3);
    for (const int width : kWidths) {
      for (const float size : {4.0F, 200.0F}) {
        const Table gate = random_table(random, 5, width, size);
        Table up = random_table(random, 5, width);
        Table out = gate;
        backend->swiglu(out.rows(), up.rows());
        backend->finish();
        for (int row = 0; row < 5; ++row) {
          for (int i = 0; i < width; ++i) {
            const double x = gate.at(row, i);
            const double expected = x / (1 + std::exp(-x)) * up.at(row, i);
            const double tolerance = (kExpRoundings + 3) * kRounding * std::abs(expected) +
                                     size * std::exp(-80.0);  // exp is constant beyond 80
            CHECK_NEAR(out.at(row, i), expected, tolerance, "gate ", x, " width ", width);
          }
        }
        CHECK(out.intact(), "width ", width);
      }
    }
  });
}

struct HeadLayout {
  int heads;
  int kv_heads;
  int size;
  int rotary_size;
  bool normed;
};

// One sequence's cache in a backend, beside a list of the same keys and values in doubles.
class AttentionCheck {
 public:
  AttentionCheck(Backend& backend, HeadLayout layout, int seed)
      : backend_(backend),
        layout_(layout),
        shape_{2, layout.kv_heads, layout.size},
        random_(seed),
        gain_(random_.floats(layout.size, 1.5F)) {
    for (int block = 0; block < 4; ++block) {
      blocks_.push_back(
          buffers_.emplace_back(backend.allocate(backend.kv_block_bytes(shape_))).get());
      std::memset(blocks_.back(), 0xFF, backend.kv_block_bytes(shape_));  // stale slots are NaNs
    }
  }

  void chain(int count) {
    pass({.blocks = blocks_, .history = history_, .count = count});
    history_ += count;
  }

  // Runs a random tree in two passes, and commits the path to its last row.
  void tree(int rows) {
    const KfTree tree = random_.tree(rows, 1);
    const int split = random_.below(rows);
    if (split > 0) pass({blocks_, history_, &tree, 0, split});
    pass({blocks_, history_, &tree, split, rows - split});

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

    const KvLayer layer = {shape_, 1, {&segment, 1}};
    const Rotary rotary = {layout_.normed ? gain_.data() : nullptr, kEpsilon, turns.rows()};
    backend_.store_kv(layer, keys.rows(), values.rows(), rotary);
    backend_.store_kv({shape_, 0, {&segment, 1}}, values.rows(), keys.rows(), rotary);  // a decoy
    backend_.attend(layer, queries.rows(), rotary, out.rows());
    backend_.finish();
    for (int row = 0; row < segment.count; ++row) {
      for (int head = 0; head < layout_.heads; ++head) {
        compare(out.part(row, head * size, size), rotated(queries, turns, row, head),
                visible(segment, segment.first + row, head / (layout_.heads / layout_.kv_heads)));
      }
    }
    CHECK(out.intact(), "head size ", size);
  }

  std::vector<const Head*> visible(const Segment& segment, int row, int kv_head) const {
    std::vector<const Head*> heads;
    for (; row >= 0; row = segment.tree != nullptr ? segment.tree->parent[row] : row - 1) {
      heads.push_back(&slots_[history_ + row][kv_head]);
    }
    for (int slot = 0; slot < history_; ++slot) heads.push_back(&slots_[slot][kv_head]);
    return heads;
  }

  // Rounding a key to halves moves its score by at most kHalfRounding * |query| * |key|, and the
  // norms, turns and products in floats add a little. Scores within d move a softmax weight by a
  // factor of at most exp(2d). Values are halves too, and both sums round once per position.
  void compare(const Vector& actual, const Vector& query,
               const std::vector<const Head*>& heads) const {
    const int size = layout_.size;
    const double scale = 1 / std::sqrt(size);
    Vector sums(size);
    Vector magnitudes(size);
    double total = 0;
    double longest = 0;
    for (const Head* head : heads) {
      const double weight = std::exp(dot(query, head->key) * scale);
      total += weight;
      longest = std::max(longest, head->key_length);
      for (int i = 0; i < size; ++i) {
        sums[i] += weight * head->value[i];
        magnitudes[i] += weight * std::abs(head->value[i]);
      }
    }
    const double drift = (kHalfRounding + (2 * size + 24) * kRounding) * scale * longest *
                         std::sqrt(dot(query, query));
    const double error =
        std::expm1(2 * drift) + kHalfRounding + 2 * (count_of(heads) + kExpRoundings) * kRounding;
    for (int i = 0; i < size; ++i) {
      CHECK_NEAR(actual[i], sums[i] / total, error * magnitudes[i] / total + kRounding,
                 "head size ", size, " history ", history_, " positions ", heads.size());
    }
  }

  Backend& backend_;
  HeadLayout layout_;
  KvShape shape_;
  Random random_;
  std::vector<float> gain_;
  std::vector<Buffer> buffers_;
  std::vector<std::byte*> blocks_;
  std::vector<std::vector<Head>> slots_;
  int history_ = 0;
};

TEST(attention_over_chains_trees_and_compacted_paths_matches_the_reference) {
  constexpr HeadLayout kLayouts[] = {
      {1, 1, 2, 2, false}, {6, 2, 10, 6, true}, {2, 2, 16, 16, false}, {1, 1, 116, 100, true}};
  for_each_isa([&](std::string_view isa) {
    const auto backend = cpu::make_backend(3, isa);
    for (const HeadLayout& layout : kLayouts) {
      AttentionCheck sequence(*backend, layout, layout.size);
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

void check_top_choices(const Table& logits, int row, int width, const TopChoices& top) {
  std::vector<Token> order(width);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](Token id) { return std::pair(-logits.at(row, id), id); });
  for (int place = 0; place < kTopChoices; ++place) {
    const Token token = place < width ? order[place] : kNoToken;
    CHECK(top.token[place] == token, "width ", width, " place ", place);
    CHECK(token == kNoToken || top.logit[place] == logits.at(row, token), "width ", width);
  }
  const double highest = logits.at(row, order[0]);
  double total = 0;
  for (const Token token : order) total += std::exp(logits.at(row, token) - highest);
  const double expected = highest + std::log(total);
  const double roundings = width + kExpRoundings + 2 * std::log(total) + std::abs(expected);
  CHECK_NEAR(top.log_total, expected, roundings * kRounding, "width ", width);
}

TEST(top_choices_give_ties_to_the_lowest_token) {
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(2, isa);
    Random random(4);
    for (const int width : kWidths) {
      std::vector<float> values;
      for (const int levels : {1, 3, 40, 5000}) {  // from all equal to hardly any ties
        for (int i = 0; i < width; ++i) values.push_back(random.below(levels) / 8.0F - 100);
      }
      Table logits(values, width);
      std::array<TopChoices, 4> top = {};
      backend->top_choices(logits.rows(), width, top.data());
      backend->finish();
      for (int row = 0; row < 4; ++row) check_top_choices(logits, row, width, top[row]);
    }
  });
}

TEST(top_choices_report_a_logit_that_is_not_finite) {
  using Limits = std::numeric_limits<float>;
  for_each_isa([](std::string_view isa) {
    const auto backend = cpu::make_backend(1, isa);
    Random random(5);
    for (const float bad : {Limits::quiet_NaN(), Limits::infinity(), -Limits::infinity()}) {
      for (int at = 0; at < 37; ++at) {
        std::vector<float> logits = random.floats(37);
        logits[at] = bad;
        TopChoices top = {};
        backend->top_choices({logits.data(), 1, 37}, 37, &top);
        backend->finish();
        CHECK(std::isnan(top.log_total), bad, " at ", at);
        for (const Token token : top.token) CHECK(token >= kNoToken && token < 37, bad, " at ", at);
      }
    }
  });
}

TEST(the_fastest_instruction_set_is_the_default_and_missing_ones_are_refused) {
  const std::vector<cpu::Isa> isas = cpu::available_isas();
  CHECK(cpu::make_backend(1)->name() == "cpu-" + std::string(isas[0].name) + "-1t", isas[0].name);
  for (const std::string_view name : {"avx512", "avx2", "neon", "portable", "abacus"}) {
    bool refused = false;
    try {
      cpu::make_backend(1, name);
    } catch (const Error&) {
      refused = true;
    }
    CHECK(refused == (std::ranges::count(isas, name, &cpu::Isa::name) == 0), name);
  }
}

TEST(the_thread_pool_runs_each_task_exactly_once) {
  const int oversubscribed = 2 * static_cast<int>(std::thread::hardware_concurrency()) + 5;
  for (const int threads : {1, 2, 3, oversubscribed}) {
    cpu::ThreadPool pool(threads);
    Random random(threads);
    std::array<std::atomic<int>, 100> runs = {};
    std::vector<std::atomic<int>> busy(threads);
    std::atomic<bool> shared_a_number = false;
    for (int job = 0; job < 2000; ++job) {
      // Idle workers go to sleep, and the next job has to cope with their waking.
      if (job % 200 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
      const int count = random.below(job % 2 == 0 ? 5 : count_of(runs));
      pool.run(count, [&](int index, int thread) {
        if (busy.at(thread)++ > 0) shared_a_number = true;
        if (job % 50 == 1 && index % 16 == 0) std::this_thread::yield();
        ++runs.at(index);
        --busy[thread];
      });
      for (int index = 0; index < count_of(runs); ++index) {
        CHECK(runs[index].exchange(0) == (index < count ? 1 : 0), "task ", index, " of ", count,
              " on ", threads, " threads");
      }
    }
    CHECK(!shared_a_number, threads, " threads");
  }
}

}  // namespace
}  // namespace kapitsa::testing
