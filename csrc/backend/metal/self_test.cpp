// A trial runs on the CPU and on the GPU with the same inputs, and their results are compared. One
// that needs other kernels comes after theirs, so that the first failure names the right one.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <sstream>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "backend/metal/probe.h"
#include "base/half.h"

namespace kapitsa::metal {
namespace {

// Tolerances are shares of the largest result. A sum here has under 2^10 terms, whose magnitudes
// add up to under 2^3 of that result, and each addition rounds by 2^-24.
constexpr float kFloatTolerance = 0x1p-11F;
// A key or value may round to the next half, 2^-10 away, and a score's terms add up to under 2^3.
constexpr float kHalfTolerance = 0x1p-7F;

struct Outcome {
  std::vector<float> values;
  bool exact = true;

  // These two read, so they come after finish().
  void add(Rows rows) { values.insert(values.end(), rows.data, row_of(rows, rows.count)); }
  void expect_same(Rows a, Rows b) {
    exact = exact && std::memcmp(a.data, b.data, values_of(a).size_bytes()) == 0;
  }
};

struct Trial {
  std::string kernel;
  std::function<void(Probe&, Outcome&)> run;
  float tolerance = kFloatTolerance;
};

// For an operation that changes `out`, given two more tables of its shape.
Trial on_rows(const char* kernel, void (*operation)(Backend&, Rows a, Rows b, Rows out)) {
  return {kernel, [operation](Probe& probe, Outcome& outcome) {
            const std::array rows = {probe.rows(3, 150), probe.rows(3, 150), probe.rows(3, 150)};
            operation(probe.backend(), rows[0], rows[1], rows[2]);
            probe.backend().finish();
            outcome.add(rows[2]);
          }};
}

void try_embedding(Probe& probe, Outcome& outcome) {
  for (int type = static_cast<int>(DType::kF32); type < kDTypeCount; ++type) {
    const Rows out = probe.zeros(2, 300);
    probe.backend().embed(*probe.weights({static_cast<DType>(type), 3, 300}), std::array{2, 0},
                          out);
    probe.backend().finish();
    outcome.add(out);
  }
}

// Every place of every tile holds the first row's input again, which must give the same bits.
void try_product(Probe& probe, Outcome& outcome, DType type, int rows) {
  const Matrix* matrix = probe.weights({type, 9, 530});
  const Rows in = probe.rounded_rows(rows, 530);
  const Rows same = probe.zeros(rows, 530);
  for (int row = 0; row < rows; ++row) std::copy_n(in.data, in.width, row_of(same, row));
  const std::array out = {probe.zeros(rows, 9), probe.zeros(rows, 9), probe.zeros(1, 9)};
  probe.backend().project(in, std::array{Projection{matrix, nullptr, out[0]}});
  probe.backend().project(same, std::array{Projection{matrix, nullptr, out[1]}});
  probe.backend().project(slice(in, 0, 1), std::array{Projection{matrix, nullptr, out[2]}});
  probe.backend().finish();
  outcome.add(out[0]);
  for (int row = 0; row < rows; ++row) outcome.expect_same(out[2], slice(out[1], row, 1));
}

void try_experts(Probe& probe, Outcome& outcome) {
  const Experts experts = {.gate = probe.weights({DType::kF32, 3 * 10, 12}, 3),
                           .up = probe.weights({DType::kF32, 3 * 10, 12}, 3),
                           .down = probe.weights({DType::kF32, 3 * 12, 10}, 3),
                           .used = 2,
                           .gate_bias = probe.rows(3, 10).data,
                           .down_bias = probe.rows(3, 12).data,
                           .scales = probe.rows(1, 3).data};
  const std::array rows = {probe.rows(14, 12), probe.rows(14, 3), probe.zeros(14, 12)};
  probe.backend().add_experts(experts, rows[0], rows[1], rows[2]);
  probe.backend().finish();
  outcome.add(rows[2]);
}

KfTree forked_tree() { return make_tree(std::array{0, 1, 2, 3, 4}, std::array{-1, 0, 0, 1, 2}); }

CompactionPlan forked_compaction(int history) {
  return plan_compaction({.length = 3, .row = {0, 2, 4}, .next = kNoToken}, history);
}

void try_cache(Probe& probe, Outcome& outcome, bool compact) {
  const KvShape shape = {1, 2, 40};
  const std::vector<std::byte*> blocks = probe.blocks(shape, 67);
  const Segment segment = {.blocks = blocks, .history = 62, .count = 5};
  const Rotary rotary = {probe.rows(1, 40).data, 1e-5F, probe.turns(5, 8)};
  const Rows rows = probe.rows(10, 80);
  probe.backend().store_kv({shape, 0, {&segment, 1}}, slice(rows, 0, 5), slice(rows, 5, 5), rotary);
  if (compact) probe.backend().compact_kv(shape, blocks, forked_compaction(62));
  std::array<uint16_t, 160> halves = {};
  for (int slot = 62; slot < 65; ++slot) {
    probe.backend().read_kv(shape, blocks, slot, halves.data());
    probe.backend().finish();
    for (const uint16_t half : halves) outcome.values.push_back(half_to_float(half));
  }
}

// The tree's last row is then decoded plainly, after its path is committed.
void try_attention(Probe& probe, Outcome& outcome, int size, int history) {
  Backend& backend = probe.backend();
  const KvShape shape = {1, 1, size};
  const KfTree tree = forked_tree();
  const std::vector<std::byte*> blocks = probe.blocks(shape, history + 5);
  const Rows turns = probe.turns(history + 5, 4);
  const std::array stored = {probe.rows(history + 5, size), probe.rows(history + 5, size)};
  Segment segment = {.blocks = blocks, .count = history + 5};
  const KvLayer cache = {.shape = shape,
                         .segments = {&segment, 1},
                         .visibility = {.window = 40},
                         .sinks = probe.rows(1, 2).data};
  backend.store_kv(cache, stored[0], stored[1], {nullptr, 0, turns});

  const std::array rows = {probe.rows(5, 2 * size), probe.zeros(6, 2 * size)};
  segment = {.blocks = blocks, .history = history, .tree = &tree, .count = 5};
  backend.attend(cache, rows[0], {nullptr, 0, slice(turns, 0, 5)}, slice(rows[1], 0, 5));
  backend.compact_kv(shape, blocks, forked_compaction(history));
  segment = {.blocks = blocks, .history = history + 2, .count = 1};
  backend.attend(cache, slice(rows[0], 4, 1), {nullptr, 0, slice(turns, 4, 1)},
                 slice(rows[1], 5, 1));
  backend.finish();
  outcome.add(rows[1]);
  outcome.expect_same(slice(rows[1], 4, 1), slice(rows[1], 5, 1));
}

// A chain, a tree, and then the tree's last row again, after the rest of its path is committed.
void try_delta(Probe& probe, Outcome& outcome, int key_size) {
  const DeltaShape shape = {1, 1, 2, key_size, 5, 4, false};
  const DeltaWeights weights = probe.delta_weights(shape);
  const DeltaInputs in = probe.delta_inputs(shape, 9);
  const Rows out = probe.zeros(10, 10);
  const KfTree tree = forked_tree();
  const std::array path = {0, 2};
  Segment segment = {.blocks = {}, .count = 4, .recurrent = probe.recurrent(shape)};
  const auto run = [&](int first_in, int first_out) {
    const auto own = [&](Rows rows) { return slice(rows, first_in, segment.count); };
    probe.backend().delta({shape, 0, {&segment, 1}}, weights,
                          {own(in.mixed), own(in.gate), own(in.time), own(in.strength)},
                          slice(out, first_out, segment.count));
  };
  run(0, 0);
  segment.tree = &tree;
  segment.count = 5;
  run(4, 4);
  segment.tree = nullptr;
  segment.count = 1;
  segment.recurrent.pending = path;
  run(8, 9);
  probe.backend().finish();
  outcome.add(out);
  outcome.expect_same(slice(out, 8, 1), slice(out, 9, 1));
}

Ranking rank_random_rows(Probe& probe) {
  const Ranking ranking = {probe.zeros<Token>(10), probe.zeros<float>(10), probe.zeros<float>(2),
                           5};
  probe.backend().rank(probe.rows(2, 2100, -4, 4), 2100, ranking);
  return ranking;
}

// Tokens are compared bit by bit, so that the tolerance cannot hide a wrong one.
void add_token(Outcome& outcome, Token token) {
  for (int bit = 0; bit < 16; ++bit) outcome.values.push_back(static_cast<float>(token >> bit & 1));
}

void try_ranking(Probe& probe, Outcome& outcome) {
  const Ranking ranking = rank_random_rows(probe);
  probe.backend().finish();
  outcome.add({ranking.logits, 1, 10});
  outcome.add({ranking.log_totals, 1, 2});
  for (const Token token : std::span(ranking.tokens, 10)) add_token(outcome, token);
}

void try_description(Probe& probe, Outcome& outcome) {
  const Ranking ranking = rank_random_rows(probe);
  const std::array rows = {probe.rows(2, kRankFeatures), probe.zeros(10, kRankFeatures)};
  probe.backend().describe_ranks(ranking, rows[0].data, row_of(rows[0], 1), rows[1]);
  probe.backend().finish();
  outcome.add(rows[1]);
}

void try_accepting(Probe& probe, Outcome& outcome, double temperature) {
  const KfTree tree = forked_tree();
  const Rows logits = probe.rows(tree.rows, 2100);
  row_of(logits, 0)[2] = row_of(logits, 2)[4] = 50;
  auto* top = probe.zeros<TopChoices>(tree.rows);
  auto* paths = probe.zeros<KfPath>(4);
  probe.backend().top_choices(logits, logits.width, top);
  for (uint64_t seed = 0; seed < 4; ++seed) {
    probe.backend().accept(tree, logits, top, {temperature, ~seed, 7, logits.width}, paths + seed);
  }
  probe.backend().finish();
  for (const KfPath& path : std::span(paths, 4)) {
    for (const int value : {path.length, path.row[1], path.row[2], path.next}) {
      add_token(outcome, value);
    }
  }
}

std::vector<Trial> row_trials() {
  return {
      on_rows("rms_norm", [](Backend& backend, Rows a, Rows b,
                             Rows out) { backend.rms_norm(a, b.data, 1e-5F, out); }),
      on_rows("scale_rows",
              [](Backend& backend, Rows a, Rows, Rows out) { backend.scale(a, 0.3F, out, true); }),
      on_rows("glu", [](Backend& backend, Rows a, Rows,
                        Rows out) { backend.glu({1.5F, 0.1F, 0.7F, 1}, out, a); }),
      on_rows("soft_cap",
              [](Backend& backend, Rows, Rows, Rows out) { backend.soft_cap(out, 0.8F); }),
      on_rows("sigmoid_gate",
              [](Backend& backend, Rows a, Rows, Rows out) { backend.sigmoid_gate(out, a); }),
      on_rows("add_gated", [](Backend& backend, Rows a, Rows b,
                              Rows out) { backend.add_gated(a, {b.data, 3, 1}, out); }),
      on_rows("combine",
              [](Backend& backend, Rows a, Rows, Rows out) {
                backend.combine(Combine::kMultiply, a, std::array{2, 0, 2}, out, 0);
              }),
      on_rows("convolve_rows",
              [](Backend& backend, Rows a, Rows b, Rows out) {
                backend.convolve_rows({b.data, b, 1, 2, 5, true}, a, out);
              }),
      on_rows("attend_densely",
              [](Backend& backend, Rows a, Rows b, Rows out) {
                backend.attend_densely(a, 2, b.data, {out.data, 3, 50});
              }),
  };
}

std::vector<Trial> all_trials() {
  std::vector<Trial> trials = row_trials();
  const auto add = [&](std::string kernel, float tolerance, auto run, auto... settings) {
    const auto bound = [=](Probe& probe, Outcome& outcome) { run(probe, outcome, settings...); };
    trials.push_back({std::move(kernel), bound, tolerance});
  };
  add("embed", kFloatTolerance, try_embedding);
  for (const DType type :
       {DType::kF32, DType::kF16, DType::kBF16, DType::kQ4, DType::kQ6, DType::kQ8, DType::kIq4}) {
    for (const int rows : {8, 16, 32}) {
      add("product_" + dtype_name(type) + "_" + std::to_string(rows), kFloatTolerance, try_product,
          type, rows);
    }
  }
  add("route, sort_uses or add_experts", kFloatTolerance, try_experts);
  add("store_kv", kHalfTolerance, try_cache, false);
  add("compact_kv", kHalfTolerance, try_cache, true);
  for (const int size : {64, 128, 256, 512}) {
    add("attend_" + std::to_string(size), kHalfTolerance, try_attention, size, 46);
  }
  add("merge_splits", kHalfTolerance, try_attention, 24, 254);
  add("delta_prepare, delta_advance_128 or delta_finish", kFloatTolerance, try_delta, 128);
  add("delta_advance_256", kFloatTolerance, try_delta, 130);
  add("rank_slices or merge_ranks", kFloatTolerance, try_ranking);
  add("describe_ranks", kFloatTolerance, try_description);
  add("accept_path", kFloatTolerance, try_accepting, 0.0);
  add("draw_slices", kFloatTolerance, try_accepting, 0.8);
  return trials;
}

Outcome run_on(Backend& backend, const Trial& trial) {
  Probe probe(backend);
  Outcome outcome;
  trial.run(probe, outcome);
  return outcome;
}

}  // namespace

std::optional<std::string> self_test(Backend& gpu) {
  const std::shared_ptr<Backend> reference = cpu::make_backend(1);
  for (const Trial& trial : all_trials()) {
    const Outcome expected = run_on(*reference, trial);
    const Outcome actual = run_on(gpu, trial);
    float largest = 0;
    for (const float value : expected.values) largest = std::max(largest, std::abs(value));
    for (size_t at = 0; at < expected.values.size(); ++at) {
      if (std::abs(actual.values[at] - expected.values[at]) <= trial.tolerance * largest) continue;
      std::ostringstream message;
      message << "the kernel " << trial.kernel << " gives " << actual.values[at]
              << " where the CPU gives " << expected.values[at];
      return message.str();
    }
    if (!actual.exact) {
      return "the kernel " + trial.kernel + " gives a row other bits beside other rows than alone";
    }
  }
  return std::nullopt;
}

}  // namespace kapitsa::metal
