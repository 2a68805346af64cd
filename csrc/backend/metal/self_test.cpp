// A trial runs on the CPU and on the GPU with the same inputs, and their results are compared. One
// that needs other kernels comes after theirs, so that the first failure names the right one.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <functional>
#include <iterator>
#include <random>
#include <sstream>

#include "backend/cpu/cpu_backend.h"
#include "backend/metal/metal_backend.h"
#include "backend/metal/probe.h"
#include "backend/metal/products.h"
#include "backend/stream_ops.h"
#include "base/half.h"

namespace kapitsa::metal {
namespace {

// Tolerances are shares of the largest result. A sum here has under 2^10 terms, whose magnitudes
// add up to under 2^3 of that result, and each addition rounds by 2^-24.
constexpr float kFloatTolerance = 0x1p-11F;
// A key or value may round to the next half, 2^-10 away, and a score's terms add up to under 2^3.
constexpr float kHalfTolerance = 0x1p-7F;
// The two backends round to bytes in different ways, each by up to 2^-8 of the largest value.
constexpr float kByteTolerance = 0x1p-4F;

constexpr size_t kTrialScratchBytes = size_t{1} << 20;

struct Outcome {
  std::vector<float> values;
  bool exact = true;

  // These read, so they come after finish().
  void add(Rows rows) { values.insert(values.end(), rows.data, row_of(rows, rows.count)); }
  void expect_same(Rows a, Rows b) { expect_same(a.data, b.data, values_of(a).size_bytes()); }
  void expect_same(const void* a, const void* b, size_t bytes) {
    exact = exact && std::memcmp(a, b, bytes) == 0;
  }
};

struct Trial {
  std::string kernel;
  std::function<void(Probe&, Outcome&)> run;
  float tolerance = kFloatTolerance;
  std::string part = kCommonPart;  // any other is asked for by MetalBackend::prepare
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

void try_embedding(Probe& probe, Outcome& outcome, DType type) {
  const Rows out = probe.zeros(2, 300);
  probe.backend().embed(*probe.weights({type, 3, 300}), std::array{2, 0}, out);
  probe.backend().finish();
  outcome.add(out);
}

// Weights on a file's own pages, as a model's are.
void try_mapping(Probe& probe, Outcome& outcome) {
  const MatrixShape shape = {DType::kF32, 3, 40};
  const std::vector<std::byte> bytes = probe.weight_bytes(shape);
  std::error_code error;
  const std::filesystem::path folder = std::filesystem::temp_directory_path(error);
  require(!error, "the self-test has no temporary folder (", error.message(), "): set TMPDIR");
  const std::string path = folder / ("kapitsa-self-test-" + std::to_string(std::random_device()()));
  File(path, File::Mode::kCreatePrivate).write(0, bytes);
  const File file(path, File::Mode::kRead);
  std::filesystem::remove(path);
  Backend& backend = probe.backend();
  auto matrix = backend.map_matrix(shape, 1, [&] { return file.map(0, shape.bytes()); });
  if (!matrix) {
    matrix =
        backend.load_matrix(shape, 1, [&](int first, int count, std::byte* values, std::byte*) {
          const int64_t row_bytes = shape.value_bytes_per_row();
          std::copy_n(bytes.data() + first * row_bytes, count * row_bytes, values);
        });
  }
  const Rows out = probe.zeros(1, shape.cols);
  backend.embed(*matrix, std::array{2}, out);
  backend.finish();
  outcome.add(out);
}

// Each operation needs the last one's result, across several command buffers.
void try_long_pass(Probe& probe, Outcome& outcome) {
  const std::array rows = {probe.rows(1, 4), probe.rows(1, 4)};
  for (int step = 0; step < 100; ++step) {
    const Rows to = rows[1 - step % 2];
    probe.backend().combine(Combine::kAdd, rows[step % 2], {}, to, 0);
    probe.backend().scale(to, step % 2 == 0 ? 1 : -1, to, false);
  }
  probe.backend().finish();
  outcome.add(rows[0]);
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

// One value in a block becomes many of one magnitude, which the CPU's rounding to 8 bits keeps.
// Blocks share a scale there, so each value undoes its column's factor.
void try_rotation(Probe& probe, Outcome& outcome, DType type) {
  const Matrix* matrix = probe.rotating_weights({type, 9, 640}, 128);
  const std::array rows = {probe.zeros(3, 640), probe.zeros(3, 9)};
  for (int block = 0; block < 3 * 5; ++block) {
    const int at = 128 * block + 43 * block % 128;
    rows[0].data[at] = 1 / matrix->rotation().factors[at % 640];
  }
  probe.backend().project(rows[0], std::array{Projection{matrix, nullptr, rows[1]}});
  probe.backend().embed(*matrix, std::array{8, 0, 3}, rows[0]);
  probe.backend().finish();
  for (const Rows& each : rows) outcome.add(each);
}

void try_experts(Probe& probe, Outcome& outcome, bool by_sigmoid) {
  const Experts experts = {.gate = probe.weights({DType::kF32, 3 * 10, 12}, 3),
                           .up = probe.weights({DType::kF32, 3 * 10, 12}, 3),
                           .down = probe.weights({DType::kF32, 3 * 12, 10}, 3),
                           .used = 2,
                           .gate_bias = probe.rows(3, 10).data,
                           .down_bias = probe.rows(3, 12).data,
                           .scales = probe.rows(1, 3).data,
                           .choice_bias = by_sigmoid ? probe.rows(1, 3).data : nullptr};
  const std::array rows = {probe.rows(18, 12), probe.rows(18, 3), probe.zeros(19, 12)};
  probe.backend().add_experts(experts, rows[0], rows[1], slice(rows[2], 0, 18));
  probe.backend().add_experts(experts, slice(rows[0], 17, 1), slice(rows[1], 17, 1),
                              slice(rows[2], 18, 1));
  probe.backend().finish();
  outcome.add(rows[2]);
  outcome.expect_same(slice(rows[2], 17, 1), slice(rows[2], 18, 1));
}

// The number of rows decides whether each of these is fused, which must change no bit.
void try_fusing(Probe& probe, Outcome& outcome) {
  Backend& backend = probe.backend();
  const std::array weights = {probe.weights({DType::kF32, 20, 150}),
                              probe.weights({DType::kF32, 20, 150})};
  const std::array in = {probe.rows(18, 150), probe.rows(1, 150)};
  const std::array out = {probe.zeros(27, 150), probe.zeros(27, 20), probe.zeros(27, 20),
                          probe.zeros(27, 20)};
  for (const auto& [first, count] : {std::pair{0, 18}, {18, 1}, {19, 8}}) {
    const auto own = [&, from = first, rows = count](int at) { return slice(out[at], from, rows); };
    backend.norm_and_route({slice(in[0], 18 - count, count), in[1].data, 1e-5F}, own(0),
                           std::array{Projection{weights[0], nullptr, own(1)}});
    backend.project_and_glu({}, own(0),
                            std::array{Projection{weights[0], nullptr, own(2)},
                                       Projection{weights[1], nullptr, own(3)}},
                            {});
  }
  backend.finish();
  for (const Rows rows : {out[1], out[2]}) {
    outcome.add(rows);
    outcome.expect_same(slice(rows, 17, 1), slice(rows, 18, 1));
    outcome.expect_same(slice(rows, 10, 8), slice(rows, 19, 8));
  }
}

KfTree forked_tree() { return make_tree(std::array{0, 1, 2, 3, 4}, std::array{-1, 0, 0, 1, 2}); }

constexpr std::array kForkedPath = {0, 2, 4};

CompactionPlan forked_compaction(int history) {
  KfPath path = {.length = count_of(kForkedPath), .row = {}, .next = kNoToken};
  std::ranges::copy(kForkedPath, std::begin(path.row));
  return plan_compaction(path, history);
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

// The tree's last row is then stored and decoded plainly, after the rest of its path is committed.
void try_attention(Probe& probe, Outcome& outcome, int size, int history, int heads, KvType type) {
  Backend& backend = probe.backend();
  const KvShape shape = {1, 1, size, type};
  const KfTree tree = forked_tree();
  const std::vector<std::byte*> blocks = probe.blocks(shape, history + 5);
  const Rows turns = probe.turns(history + 5, 4);
  const std::array stored = {probe.rows(history + 5, size), probe.rows(history + 5, size)};
  Segment segment = {.blocks = blocks, .count = history};
  const KvLayer cache = {.shape = shape,
                         .segments = {&segment, 1},
                         .visibility = {.window = 40},
                         .sinks = probe.rows(1, heads).data};
  backend.store_kv(cache, slice(stored[0], 0, history), slice(stored[1], 0, history),
                   {nullptr, 0, slice(turns, 0, history)});

  const std::array rows = {probe.rows(5, heads * size), probe.zeros(6, heads * size),
                           probe.rows(5, heads * size)};
  segment = {.blocks = blocks, .history = history, .tree = &tree, .count = 5};
  backend.store_and_attend(cache,
                           {.keys = slice(stored[0], history, 5),
                            .values = slice(stored[1], history, 5),
                            .key_rotary = {nullptr, 0, slice(turns, history, 5)},
                            .queries = rows[0],
                            .query_rotary = {nullptr, 0, slice(turns, 0, 5)}},
                           slice(rows[1], 0, 5));
  backend.sigmoid_gate(slice(rows[1], 0, 5), rows[2]);
  CompactionPlan plan = forked_compaction(history);
  plan.count -= 1;
  backend.compact_kv(shape, blocks, plan);
  segment = {.blocks = blocks, .history = history + 2, .count = 1};
  backend.store_and_attend(cache,
                           {.keys = slice(stored[0], history + 4, 1),
                            .values = slice(stored[1], history + 4, 1),
                            .key_rotary = {nullptr, 0, slice(turns, history + 4, 1)},
                            .queries = slice(rows[0], 4, 1),
                            .query_rotary = {nullptr, 0, slice(turns, 4, 1)},
                            .gate = slice(rows[2], 4, 1)},
                           slice(rows[1], 5, 1));
  backend.finish();
  outcome.add(rows[1]);
  outcome.expect_same(slice(rows[1], 4, 1), slice(rows[1], 5, 1));
}

// Every kernel of the streams and of the n-gram layer, over a tree. Its path is then decoded row by
// row, and finds its earlier inputs where they were copied to.
void try_streams(Probe& probe, Outcome& outcome) {
  StreamOps& ops = probe.backend().stream_ops();
  constexpr int kTaps = 3;
  const KfTree tree = forked_tree();
  const std::array in = {probe.rows(5, 450), probe.rows(5, 450), probe.rows(5, 450),
                         probe.rows(5, 3)};
  const float* weights = probe.rows(kTaps, 450).data;
  const Rows history = probe.rows(kTaps - 1, 450);  // the newest first
  const Rows kept = probe.zeros(5, 450);
  // A pass of one row reads its ancestors from `kept`, and leaves itself there.
  const auto run = [&](std::span<const int> rows) {
    const auto own = [&](int at) { return probe.copy_of(in[at], rows); };
    const std::array wide = {own(0), own(1), own(2)};  // the state, the keys and the queries
    const Rows normed = probe.zeros(count_of(rows), 450);
    const Rows narrow = probe.zeros(count_of(rows), 150);
    std::vector<const float*> inputs;
    for (int at = 0; at < count_of(rows); ++at) {
      for (int back = 0, row = rows[at]; back < kTaps; ++back) {
        inputs.push_back(back == 0 ? row_of(normed, at)
                         : row < 0 ? row_of(history, -1 - row)
                                   : row_of(rows.size() == 1 ? kept : normed, row));
        row = row > 0 ? tree.parent[row] : row - 1;
      }
    }
    ops.norm(wide[0], 3, weights, 1e-5F, normed);
    ops.gated_sum(normed, wide[1], narrow);
    ops.add_shares(narrow, own(3), wide[0]);
    ops.take_values(wide[1], wide[2], narrow);
    ops.norm(wide[1], 3, weights, 1e-5F, normed);
    ops.add_convolution(weights, inputs, wide[1], wide[0]);
    if (rows.size() == 1)
      ops.copy_rows(std::array{RowCopy{normed.data, row_of(kept, rows[0])}}, 450);
    return wide[0];
  };
  const Rows together = run(std::array{0, 1, 2, 3, 4});
  std::vector<Rows> alone;
  alone.reserve(kForkedPath.size());
  for (const int row : kForkedPath) alone.push_back(run(std::array{row}));
  probe.backend().finish();
  outcome.add(together);
  for (int at = 0; at < count_of(alone); ++at) {
    outcome.add(alone[at]);
    outcome.expect_same(slice(together, kForkedPath[at], 1), alone[at]);
  }
}

// A tree whose rows end groups on two branches, and each choose so many of 20 or so. A second
// sequence decodes the tree's path row by row, and both then go on by two rows. The indexer's keys
// reach the output only through the choice, which hides their last bits, so their cache is
// compared too.
void try_sparse_attention(Probe& probe, Outcome& outcome, int groups) {
  Backend& backend = probe.backend();
  constexpr int kHistory = 60;
  constexpr int kSlots = kHistory + 5;
  constexpr int kInputs = kSlots + 2;
  const KfTree tree = forked_tree();
  const std::array shapes = {KvShape{1, 1, 24}, KvShape{1, 1, 20, KvType::kFloatKeys}};
  const Rows keys = probe.rows(kInputs, 24);
  const Rows values = probe.rows(kInputs, 24);
  const Rows queries = probe.rows(kInputs, 48);
  const Rows index_keys = probe.rows(kInputs, 20);
  const Rows index_queries = probe.rows(kInputs, 40);
  const Rows turns = probe.turns(kInputs, 4);
  const float* gain = probe.rows(1, 24).data;

  using Caches = std::array<std::vector<std::byte*>, 2>;
  const auto run = [&](const Caches& blocks, int history, const KfTree* own_tree, int first_input,
                       int count) {
    const auto own = [&](Rows rows) { return slice(rows, first_input, count); };
    const std::array segments = {Segment{blocks[0], history, own_tree, 0, count},
                                 Segment{blocks[1], history, own_tree, 0, count}};
    const KvLayer cache = {shapes[0], 0, std::span(segments).first(1)};
    const Rotary rotary = {gain, 1e-5F, own(turns)};
    const Indexing indexing = {.cache = {shapes[1], 0, std::span(segments).last(1)},
                               .keys = own(index_keys),
                               .key_rotary = rotary,
                               .queries = own(index_queries),
                               .query_rotary = rotary,
                               .group_size = 3,
                               .groups = groups};
    const Rows out = probe.zeros(count, 48);
    backend.store_kv(cache, own(keys), own(values), rotary);
    backend.store_index(indexing);
    if (history > 0) backend.attend_sparsely(cache, indexing, own(queries), rotary, out);
    return out;
  };
  const auto start = [&] {
    Caches blocks = {probe.blocks(shapes[0], kSlots), probe.blocks(shapes[1], kSlots)};
    run(blocks, 0, nullptr, 0, kHistory);
    return blocks;
  };

  const Caches forked = start();
  const Rows together = run(forked, kHistory, &tree, kHistory, 5);
  for (const int at : {0, 1})
    backend.compact_kv(shapes[at], forked[at], forked_compaction(kHistory));
  const Caches plain = start();
  std::vector<Rows> alone;
  alone.reserve(kForkedPath.size());
  for (const int row : kForkedPath) {
    alone.push_back(run(plain, kHistory + count_of(alone), nullptr, kHistory + row, 1));
  }
  // These overwrite what the tree has left behind its path.
  const std::array later = {run(forked, kSlots - 2, nullptr, kSlots, 2),
                            run(plain, kSlots - 2, nullptr, kSlots, 2)};
  backend.finish();
  outcome.add(together);
  outcome.add(later[0]);
  for (int at = 0; at < count_of(alone); ++at) {
    outcome.expect_same(slice(together, kForkedPath[at], 1), alone[at]);
  }
  outcome.expect_same(later[0], later[1]);
  for (int block = 0; block < count_of(plain[1]); ++block) {
    outcome.expect_same(forked[1][block], plain[1][block], backend.kv_block_bytes(shapes[1]));
  }
}

// A chain, a tree, and then the tree's last row again, after the rest of its path is committed.
template <typename Layer>
void try_recurrent(Probe& probe, Outcome& outcome, RecurrentBytes bytes, const Layer& run_layer) {
  const Rows out = probe.zeros(10, 10);
  const KfTree tree = forked_tree();
  Segment segment = {.blocks = {}, .count = 4, .recurrent = probe.recurrent(bytes)};
  const auto run = [&](int first_in, int first_out) {
    run_layer(RecurrentLayer{{}, bytes, {&segment, 1}}, first_in,
              slice(out, first_out, segment.count));
  };
  run(0, 0);
  segment.tree = &tree;
  segment.count = 5;
  run(4, 4);
  segment.tree = nullptr;
  segment.count = 1;
  segment.recurrent.pending = std::span(kForkedPath).first(2);
  run(8, 9);
  probe.backend().finish();
  outcome.add(out);
  outcome.expect_same(slice(out, 8, 1), slice(out, 9, 1));
}

void try_delta(Probe& probe, Outcome& outcome, int key_size) {
  const DeltaShape shape = {1, 2, key_size, 5, 4, false};
  const DeltaWeights weights = probe.delta_weights(shape);
  const DeltaInputs in = probe.delta_inputs(shape, 9);
  const auto run = [&](const RecurrentLayer& layer, int first, Rows out) {
    const auto own = [&](Rows rows) { return slice(rows, first, out.count); };
    probe.backend().delta({layer, shape}, weights,
                          {own(in.mixed), own(in.gate), own(in.time), own(in.strength)}, out);
  };
  try_recurrent(probe, outcome, probe.backend().delta_bytes(shape), run);
}

void try_short_convolution(Probe& probe, Outcome& outcome) {
  const ShortConvolution convolution = {probe.rows(5, 10).data, probe.rows(1, 10).data, 10, 5};
  const Rows in = probe.rows(9, 30);
  const auto run = [&](const RecurrentLayer& layer, int first, Rows out) {
    probe.backend().short_convolution(layer, convolution, slice(in, first, out.count), out);
  };
  try_recurrent(probe, outcome, convolution.bytes(), run);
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

// The CPU has no filters here, so it is given logits that only the survivors can win with: top_k
// leaves tokens 0 to 5, whose weights fall by a tenth each, and the other filter 0 to 3.
void try_filters(Probe& probe, Outcome& outcome, double top_p, double min_p) {
  Backend& backend = probe.backend();
  const bool filters = backend.deferred();
  const KfTree tree = make_tree(std::array{0}, std::array{-1});
  const Rows logits = probe.zeros(1, 40);
  for (int token = 0; token < logits.width; ++token) {
    logits.data[token] = filters || token < 4 ? -0.1F * static_cast<float>(token) : -1000;
  }
  auto* top = probe.zeros<TopChoices>(1);
  const std::span paths(probe.zeros<KfPath>(12), 12);
  backend.top_choices(logits, logits.width, top);
  for (uint64_t seed = 0; seed < paths.size(); ++seed) {
    const Draw draw = {1, seed, 7, logits.width, 6, top_p, min_p};
    backend.accept(tree, logits, top, filters ? draw : Draw{1, seed, 7, logits.width},
                   &paths[seed]);
  }
  backend.finish();
  for (const KfPath& path : paths) add_token(outcome, path.next);
}

// Nor has it penalties, so it is given the logits that they should leave. Each row's best token
// then comes second: one of the prompt, one of the path, and one that the reply has used 3 times.
void try_penalties(Probe& probe, Outcome& outcome) {
  Backend& backend = probe.backend();
  const KfTree tree = make_tree(std::array{0, 2, 5}, std::array{-1, 0, 1});
  const Rows logits = probe.rows(tree.rows, 2100);
  const auto set = [&](int row, Token token, float before, float after) {
    row_of(logits, row)[token] = backend.deferred() ? before : after;
  };
  set(0, 1500, 12, 6);
  set(0, 2, 7, 7);
  set(1, 2, 14, 5.5F);
  set(1, 5, 6, 6);
  set(2, 3, 16, 5.5F);
  set(2, 1, 12, 6);
  Draw draw = {.choices = logits.width};
  if (backend.deferred()) draw.penalties = {2, 1, 0.5, {{1, 0}, {3, 3}, {1500, 0}}};
  auto* top = probe.zeros<TopChoices>(tree.rows);
  auto* path = probe.zeros<KfPath>(1);
  backend.top_choices(logits, logits.width, top);
  backend.accept(tree, logits, top, draw, path);
  backend.finish();
  add_token(outcome, path->length);
  add_token(outcome, path->next);
}

// Nor does it guess, so it draws from the top choices as they should be scored. Their weights fall
// by a tenth each, top_p refuses those from 4 on, and the reply has used token 0 twice.
void try_guessing(Probe& probe, Outcome& outcome) {
  Backend& backend = probe.backend();
  const KfTree tree = make_tree(std::array{0}, std::array{-1});
  const Rows logits = probe.zeros(1, kTopChoices);
  for (int token = 0; token < logits.width; ++token) {
    const float loss = token == 0 ? 2 : token >= 4 ? kFilteredOut : 0;
    logits.data[token] = -0.1F * static_cast<float>(token) - (backend.deferred() ? 0 : loss);
  }
  auto* top = probe.zeros<TopChoices>(1);
  const std::span paths(probe.zeros<KfPath>(24), 24);
  backend.top_choices(logits, logits.width, top);
  for (uint64_t seed = 0; seed < paths.size(); ++seed) {
    if (backend.deferred()) {
      backend.guess(top, {1, seed, 7, logits.width, 0, 0.55, 0, {1, 1, 0.5, {{0, 2}}}},
                    &paths[seed].next);
    } else {
      backend.accept(tree, logits, top, {1, seed, 7, logits.width}, &paths[seed]);
    }
  }
  backend.finish();
  for (const KfPath& path : paths) add_token(outcome, path.next);
}

std::vector<Trial> row_trials() {
  return {
      on_rows("row_steps, in a norm,", [](Backend& backend, Rows a, Rows b,
                                          Rows out) { backend.rms_norm(a, b.data, 1e-5F, out); }),
      on_rows("row_steps, in scaling,",
              [](Backend& backend, Rows a, Rows, Rows out) { backend.scale(a, 0.3F, out, true); }),
      on_rows("glu", [](Backend& backend, Rows a, Rows,
                        Rows out) { backend.glu({1.5F, 0.1F, 0.7F, 1}, out, a); }),
      on_rows("soft_cap",
              [](Backend& backend, Rows, Rows, Rows out) { backend.soft_cap(out, 0.8F); }),
      on_rows("sigmoid_gate",
              [](Backend& backend, Rows a, Rows, Rows out) { backend.sigmoid_gate(out, a); }),
      on_rows("row_steps, in a gated sum,",
              [](Backend& backend, Rows a, Rows b, Rows out) {
                backend.add_gated(a, {b.data, 3, 1}, out);
              }),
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

template <typename Run, typename... Settings>
Trial trial_of(std::string part, std::string kernel, float tolerance, Run run,
               Settings... settings) {
  const auto bound = [=](Probe& probe, Outcome& outcome) { run(probe, outcome, settings...); };
  return {std::move(kernel), bound, tolerance, std::move(part)};
}

// Weight types, attention and the delta rule. A model needs few of them.
std::vector<Trial> variant_trials() {
  std::vector<Trial> trials;
  const auto add = [&](auto... arguments) { trials.push_back(trial_of(std::move(arguments)...)); };
  for (int index = static_cast<int>(DType::kF32); index < kDTypeCount; ++index) {
    const auto type = static_cast<DType>(index);
    const std::string part = type == DType::kF32 ? kCommonPart : dtype_name(type);
    add(part, "embed", kFloatTolerance, try_embedding, type);
    for (int size = 0; size < 3; ++size) {
      add(part, product_kernels(type)[size], kFloatTolerance, try_product, type, 8 << size);
    }
    if (!is_quantized(type)) continue;
    add(part, "row_steps, in a rotation,", kFloatTolerance, try_rotation, type);
  }
  add(kCommonPart, "store_kv", kHalfTolerance, try_cache, false);
  add(kCommonPart, "compact_kv", kHalfTolerance, try_cache, true);
  for (const int size : {64, 128, 256, 512}) {
    const int heads = size >= 256 ? 7 : 2;  // 7 heads fill a threadgroup
    const std::string halves = "attend_" + std::to_string(size);
    const std::string bytes = "attend_q8_" + std::to_string(size);
    add(size == 64 ? kCommonPart : halves, halves, kHalfTolerance, try_attention, size, 46, heads,
        KvType::kF16);
    add(bytes, bytes, kByteTolerance, try_attention, size, 46, heads, KvType::kQ8);
  }
  add("delta_advance_128", "delta_prepare, delta_advance_128 or delta_finish", kFloatTolerance,
      try_delta, 128);
  add("delta_advance_256", "delta_prepare, delta_advance_256 or delta_finish", kFloatTolerance,
      try_delta, 130);
  return trials;
}

std::vector<Trial> all_trials() {
  std::vector<Trial> trials = row_trials();
  std::ranges::move(variant_trials(), std::back_inserter(trials));
  const auto add = [&](auto... arguments) {
    trials.push_back(trial_of(kCommonPart, arguments...));
  };
  add("embed, on a mapped file,", kFloatTolerance, try_mapping);
  add("combine, over several command buffers,", kFloatTolerance, try_long_pass);
  add("product_f32, with a norm or a gate,", kFloatTolerance, try_fusing);
  for (const bool by_sigmoid : {false, true}) {
    add("route, sort_uses, list_tiles or route_and_sort", kFloatTolerance, try_experts, by_sigmoid);
  }
  add("merge_splits", kHalfTolerance, try_attention, 24, 255, 2, KvType::kF16);
  add("short_convolution", kFloatTolerance, try_short_convolution);
  add("rank_slices or merge_ranks", kFloatTolerance, try_ranking);
  add("describe_ranks", kFloatTolerance, try_description);
  add("accept_path", kFloatTolerance, try_accepting, 0.0);
  add("draw_slices", kFloatTolerance, try_accepting, 0.8);
  add("draw_filtered", kFloatTolerance, try_filters, 0.65, 0.0);
  add("draw_filtered", kFloatTolerance, try_filters, 1.0, 0.7);
  add("penalize", kFloatTolerance, try_penalties);
  add("guess", kFloatTolerance, try_guessing);
  trials.push_back(trial_of(kSparsePart, "of streams.metal", kFloatTolerance, try_streams));
  for (const int groups : {3, 18}) {  // with most of them, a group that ends in the tree is chosen
    trials.push_back(
        trial_of(kSparsePart, "of sparse.metal", kHalfTolerance, try_sparse_attention, groups));
  }
  return trials;
}

Outcome run_on(Backend& backend, const Trial& trial) {
  Probe probe(backend);
  Outcome outcome;
  trial.run(probe, outcome);
  return outcome;
}

std::optional<std::string> fault_in(const Trial& trial, Backend& gpu, Backend& reference) {
  const Outcome expected = run_on(reference, trial);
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
  if (actual.exact) return std::nullopt;
  return "the kernel " + trial.kernel + " gives a row other bits beside other rows than alone";
}

}  // namespace

std::vector<std::string> self_test_parts() {
  std::vector<std::string> parts;
  for (const Trial& trial : all_trials()) {
    if (std::ranges::find(parts, trial.part) == parts.end()) parts.push_back(trial.part);
  }
  return parts;
}

std::optional<std::string> self_test(const std::string& part,
                                     const std::function<void(double)>& progress) {
  std::vector<Trial> trials = all_trials();
  std::erase_if(trials, [&](const Trial& trial) { return trial.part != part; });
  if (trials.empty()) return std::nullopt;

  // A backend of its own, since a model's may be in the middle of loading.
  const std::shared_ptr<Backend> gpu = make_backend(1, {.scratch_bytes = kTrialScratchBytes});
  const std::shared_ptr<Backend> reference = cpu::make_backend(1);
  std::optional<std::string> fault;
  for (int done = 0; done < count_of(trials) && !fault; ++done) {
    if (progress) progress(static_cast<double>(done) / count_of(trials));
    fault = fault_in(trials[done], *gpu, *reference);
  }
  if (progress) progress(1);
  return fault;
}

}  // namespace kapitsa::metal
