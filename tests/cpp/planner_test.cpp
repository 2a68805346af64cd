// The engine's real round, with a scripted target and drafters on a simulated machine.
#include <algorithm>
#include <set>
#include <utility>

#include "engine/engine.h"
#include "harness.h"
#include "scripted_model.h"

namespace kapitsa::testing {
namespace {

constexpr double kPassMs = 30;
constexpr double kRowMs = 3;
constexpr double kStepMs = 3;
constexpr int kVocabulary = 1000;

// The target's token at a position.
Token truth(int position) { return static_cast<Token>(mix(1, position) % kVocabulary); }

// A token that the target never chooses.
Token wrong(int drafter) { return kVocabulary + drafter; }

// Whether an event of this probability happens at a position.
bool happens(double probability, int seed, int position) {
  return static_cast<double>(mix(mix(2, seed), position) >> 11) * 0x1p-53 < probability;
}

using Script = std::function<Token(int position)>;

// Offers one child for each node, always with the same claim, and some hopeless siblings.
struct ScriptedDrafter final : Drafter {
  Script script;
  float claim = 0;
  int siblings = 0;
  double step_ms = kStepMs;
  double token_ms = 0;  // to read one, of the last thousand
  int tokens_read = 0;
  double* now = nullptr;
  const Candidates* candidates = nullptr;  // of the latest round that asked it

  struct Session final : DraftSession {
    explicit Session(ScriptedDrafter& owner) : drafter(owner) {}
    void catch_up(std::span<const Token> tokens) override {
      const int unread = count_of(tokens) - std::exchange(known, count_of(tokens));
      *drafter.now += drafter.token_ms * std::min(unread, 1000);
      drafter.tokens_read += std::min(unread, 1000);
    }
    void commit(const Commit& /*commit*/) override {}
    void expand(const Expansion& expansion) override {
      *drafter.now += drafter.step_ms;
      drafter.candidates = &expansion.candidates;
      for (const int node : expansion.nodes) {
        expansion.offer(node, drafter.script(expansion.child_position(node)), drafter.claim);
        for (int i = 1; i <= drafter.siblings; ++i) {
          expansion.offer(node, wrong(kMaxDrafters + i), 0.001F);
        }
      }
    }
    ScriptedDrafter& drafter;
    int known = 0;
  };
  std::unique_ptr<DraftSession> open() override { return std::make_unique<Session>(*this); }
};

// One endless reply. Drafters must be added before anything else is done.
class Simulation {
 public:
  explicit Simulation(std::optional<int> pinned = {}) : pinned_(pinned) {}

  void add_drafter(Script script, float claim, int siblings = 0) {
    auto drafter = std::make_shared<ScriptedDrafter>();
    drafter->script = std::move(script);
    drafter->claim = claim;
    drafter->siblings = siblings;
    drafter->now = &now_;
    drafters_.push_back(std::move(drafter));
  }

  // Returns how many tokens it emitted.
  int round() {
    engine().step();
    const int emitted = count_of(engine_->take(0).tokens);
    position_ += emitted;
    return emitted;
  }

  // Emits at least this many tokens. Returns their speed as a multiple of plain decoding's.
  double run(int tokens) {
    engine();
    const double started = now_;
    int emitted = 0;
    while (emitted < tokens) emitted += round();
    return emitted * kPassMs / (now_ - started);
  }

  ScriptedDrafter& drafter(int index) { return *drafters_[index]; }
  int position() const { return position_; }
  KfBudget& budget() { return engine().budget(); }
  const Candidates& candidates() const { return *drafters_[0]->candidates; }

  KfTree tree = {};     // the latest that was verified
  std::set<int> sizes;  // of all so far

 private:
  Engine& engine() {
    if (engine_) return *engine_;
    const auto backend = std::make_shared<ScriptedBackend>();
    backend->choices = [](const Segment& pass, int row) {
      return only(truth(pass.position(row) + 1));
    };
    backend->on_pass = [this](const Segment& pass) {
      now_ += kPassMs + kRowMs * (pass.count - 1);
      if (pass.tree == nullptr) return;
      tree = *pass.tree;
      sizes.insert(tree.rows);
    };
    engine_ = std::make_unique<Engine>(
        ScriptedBackend::model(2 * kVocabulary), backend,
        std::vector<std::shared_ptr<Drafter>>(drafters_.begin(), drafters_.end()), 1 << 16,
        [this] { return now_; });
    Request request;
    request.prompt = {truth(0)};
    request.rows = pinned_;
    engine_->add(request);
    engine_->step();  // the prefill
    engine_->take(0);
    return *engine_;
  }

  std::optional<int> pinned_;
  double now_ = 0;
  int position_ = 2;
  std::vector<std::shared_ptr<ScriptedDrafter>> drafters_;
  std::unique_ptr<Engine> engine_;
};

Script right_with(double probability, int seed) {
  return [=](int position) {
    return happens(probability, seed, position) ? truth(position) : wrong(seed);
  };
}

TEST(an_always_wrong_drafter_keeps_97_percent_of_plain_speed) {
  for (const float claim : {0.1F, 0.3F, 0.5F, 0.8F, 0.9F, 1.0F}) {
    Simulation simulation;
    simulation.add_drafter(right_with(0, 0), claim);
    const double speed = simulation.run(512);
    CHECK(speed >= 0.97, speed, " with a claim of ", claim);
  }
}

TEST(speculation_resumes_within_64_tokens_of_a_drafter_turning_perfect) {
  for (const float claim : {0.3F, 0.8F, 1.0F}) {
    for (int turn = 512; turn < 512 + 40; ++turn) {  // at every phase of the budget's probing
      Simulation simulation;
      simulation.add_drafter([=](int at) { return at >= turn ? truth(at) : wrong(0); }, claim);
      // A lucky probe does not count: from here on, every round must gain from a guess.
      int last_plain = 0;
      while (simulation.position() < turn + 192) {
        if (simulation.round() == 1) last_plain = simulation.position();
      }
      CHECK(last_plain - turn <= 64, last_plain - turn, " with a claim of ", claim);
      const double speed = simulation.run(128);
      CHECK(speed >= 2, speed, " with a claim of ", claim);
    }
  }
}

// On one text, the best of many sizes is also the one whose rounds happened to fall best. So each
// side is the mean over several.
TEST(the_budget_is_within_3_percent_of_the_best_pinned_size) {
  constexpr int kTexts = 12;
  const auto speed = [](std::optional<int> rows, float claim) {
    double total = 0;
    for (int seed = 0; seed < kTexts; ++seed) {
      Simulation simulation(rows);
      simulation.add_drafter(right_with(0.8, seed), claim);
      total += simulation.run(1024);
    }
    return total / kTexts;
  };
  double best = 0;
  for (const int rows : {1, 2, 3, 4, 5, 6, 7, 8, 12}) best = std::max(best, speed(rows, 0.8F));
  for (const float claim : {0.4F, 0.8F, 1.0F}) {
    const double chosen = speed({}, claim);
    CHECK(chosen >= 0.97 * best, chosen, " against ", best, " with a claim of ", claim);
  }
}

// The gain of a step is then close to its price, and a tiled backend pays only for several steps.
TEST(a_perfect_drafter_is_never_dropped) {
  for (const bool tiled : {false, true}) {
    for (const float claim : {0.3F, 0.8F, 1.0F}) {
      Simulation simulation;
      simulation.add_drafter(right_with(1, 0), claim, tiled ? 31 : 0);
      if (tiled) simulation.budget().set_rows(std::vector{8, 16, 32});
      simulation.run(64);
      for (bool was_plain = false; simulation.position() < 4096;) {
        const bool plain = simulation.round() == 1;  // one at a time may be a probe of its cost
        CHECK(!(plain && was_plain), "at ", simulation.position(), " with a claim of ", claim,
              tiled ? ", tiled" : "");
        was_plain = plain;
      }
    }
  }
}

// At this rate a step of 3 ms costs 0.15 tokens.
TEST(a_kind_of_step_is_given_up_only_after_losing_about_a_token) {
  const DraftStep step = {.first = false, .need = 0.4};
  StepValue value;
  int taken = 0;
  for (; taken < 100 && value.worth_taking(step, 0.05); ++taken) value.record(step, 0, 3, 0.05);
  CHECK(taken >= 7 && taken <= 8, taken);
  value.record({.first = false, .need = 0.8}, 3, 3, 0.05);
  CHECK(value.pays(step, 0.05), "a gain at one need must count for the others");
}

// A ninth row begins to wait for arithmetic, which the times of wider passes do not show.
TEST(a_batch_that_gains_little_times_a_pass_without_guesses) {
  KfBudget budget;
  const auto run = [&](int rows) {
    const double ms = rows == 8 ? 23 : 22 + rows;
    budget.observe_pass({.load = {8, rows}, .tokens = 10, .expected = 10, .verify_ms = ms});
  };
  for (int round = 0; round < 100; ++round) run(11 + round % 4);
  const std::array weights = {1.0, 0.4};
  int plain = 0;
  for (int round = 0; round < 20; ++round) {
    std::vector<DraftedTree> trees(8, {weights});
    budget.allocate_rows(trees, {}, 0);
    int rows = 0;
    for (const DraftedTree& tree : trees) rows += tree.rows;
    run(rows);
    plain += rows == 8 ? 1 : 0;
  }
  CHECK(plain >= 14, plain);
}

TEST(only_the_backends_row_counts_are_chosen) {
  const std::vector<int> counts = {8, 16, 32};
  std::set<int> used;
  for (const double accuracy : {0.0, 0.5, 0.8, 1.0}) {
    Simulation simulation;
    simulation.add_drafter(right_with(accuracy, 0), 0.8F, 31);  // enough to fill any tree
    simulation.budget().set_rows(counts);
    simulation.run(512);
    used.merge(simulation.sizes);
  }
  for (const int rows : used) CHECK(rows == 1 || std::ranges::count(counts, rows) == 1, rows);
  CHECK(used.contains(1) && used.contains(8) && used.contains(16), used.size(), " sizes");
}

TEST(equal_children_of_two_drafters_merge) {
  Simulation simulation(4);
  simulation.add_drafter(right_with(1, 0), 0.6F);
  simulation.add_drafter(right_with(1, 1), 0.7F);
  simulation.round();
  const KfTree& tree = simulation.tree;
  CHECK(tree.rows == 4, tree.rows);
  for (int row = 1; row < tree.rows; ++row) {
    CHECK(tree.parent[row] == row - 1 && tree.token[row] == truth(row + 1), "row ", row);
  }
  const Candidate& child = simulation.candidates()[1];
  CHECK(child.offered == 3 && child.raw[0] == 0.6F && child.raw[1] == 0.7F, int{child.offered});
}

// Each drafter is right half of the time in both cases, so only the blend can tell them apart.
TEST(the_worth_of_agreement_is_learned) {
  const auto rate_when_agreeing = [](const Script& first, const Script& second) {
    Simulation simulation(4);
    simulation.add_drafter(first, 0.5F);
    simulation.add_drafter(second, 0.5F);
    simulation.run(2000);
    Candidates candidates;
    candidates.reset(0);
    candidates.offer(0, 1, 0, 0.5F);
    candidates.offer(0, 1, 1, 0.5F);
    simulation.budget().acceptance().weigh(candidates, 0);
    return candidates[1].probability;
  };
  // These make different mistakes, so they agree only on the truth.
  const float independent = rate_when_agreeing(right_with(0.5, 0), right_with(0.5, 1));
  CHECK(independent > 0.9, independent);
  const float twins = rate_when_agreeing(right_with(0.5, 0), right_with(0.5, 0));
  CHECK_NEAR(twins, 0.5, 3 * 0.5 / std::sqrt(200), "three standard errors of 200 recent outcomes");
}

// Always right about a text of zeros, and reads a token in a millisecond.
struct SlowReader final : Drafter {
  double now = 0;
  int longest_unread = 0;  // by any session that has committed

  struct Session final : DraftSession {
    explicit Session(SlowReader& owner) : drafter(owner) {}
    void catch_up(std::span<const Token> tokens) override {
      drafter.now += count_of(tokens) - std::exchange(known, count_of(tokens));
    }
    void expand(const Expansion& expansion) override {
      for (const int node : expansion.nodes) expansion.offer(node, 0, 0.9F);
    }
    void commit(const Commit& commit) override {
      drafter.longest_unread = std::max(drafter.longest_unread, count_of(commit.tokens) - known);
    }
    SlowReader& drafter;
    int known = 0;
  };
  std::unique_ptr<DraftSession> open() override { return std::make_unique<Session>(*this); }
};

// Beside a drafter that copies, one that is as good but must read every token first.
TEST(a_drafter_is_not_read_during_a_copy_and_is_back_soon_after_it) {
  constexpr int kCopyEnds = 20'000;
  Simulation both;
  both.add_drafter([](int at) { return at < kCopyEnds ? truth(at) : wrong(0); }, 0.99F);
  both.drafter(0).step_ms = 0;
  Simulation reader;
  for (Simulation* simulation : {&reader, &both}) simulation->add_drafter(right_with(0.9, 1), 0.9F);
  reader.drafter(0).token_ms = both.drafter(1).token_ms = 0.5;
  both.run(kCopyEnds - 100);
  CHECK(both.drafter(1).tokens_read < kCopyEnds / 5, both.drafter(1).tokens_read);
  for (Simulation* simulation : {&reader, &both}) {
    simulation->run(kCopyEnds + 128 - simulation->position());
  }
  const double later = both.run(1024) / reader.run(1024);
  CHECK(later >= 0.9, later);
}

TEST(drafters_that_fell_behind_catch_up_over_several_rounds) {
  const auto drafter = std::make_shared<SlowReader>();
  const auto backend = std::make_shared<ScriptedBackend>();
  backend->choices = [](const Segment&, int) { return only(0); };
  backend->on_pass = [&](const Segment&) { drafter->now += kPassMs; };
  Engine engine(ScriptedBackend::model(kVocabulary), backend, {drafter}, 1 << 16,
                [&] { return drafter->now; });
  Request request;
  request.prompt.resize(220);
  for (int sequence = 0; sequence < 8; ++sequence) engine.add(request);

  double slowest = 0;
  for (int round = 0; round < 60; ++round) {
    const double started = drafter->now;
    drafter->longest_unread = 0;
    engine.step();
    slowest = std::max(slowest, drafter->now - started);
  }
  CHECK(slowest < 3 * 220, "a round took ", slowest, " ms");
  CHECK(drafter->longest_unread < 220, drafter->longest_unread);
}

// A draft model and a machine whose times have the shape of a CPU's: up to eight rows wait for
// memory and cost little more than one, and further rows wait for arithmetic.
struct SharedDrafter final : Drafter {
  static double pass_ms(int rows) { return std::max(28 + 1.0 * rows, 4 + 4.0 * rows); }
  static constexpr double kShare = 0.09;  // of the target's size

  double now = 0;
  int steps = 0;
  int expansions = 0;
  int tokens_read = 0;

  struct Session final : DraftSession {
    explicit Session(SharedDrafter& owner) : drafter(owner), seed(owner.sessions++) {}
    void begin(const DraftPrompt& prompt) override { length = count_of(prompt.tokens); }
    int unread() const override { return length - known; }
    void catch_up(std::span<const Token> tokens) override {
      const int fresh = count_of(tokens) - std::exchange(known, count_of(tokens));
      drafter.tokens_read += fresh;
      if (fresh > 4) drafter.now += kShare * pass_ms(fresh);
    }
    // It is sure of half of its guesses, and right as often as it claims.
    void expand(const Expansion& expansion) override {
      for (const int node : expansion.nodes) {
        const int position = expansion.child_position(node);
        const float claim = happens(0.5, 1000 + seed, position) ? 0.9F : 0.45F;
        expansion.offer(node, right_with(claim, seed % kVocabulary)(position), claim);
      }
    }
    void commit(const Commit& commit) override { length = count_of(commit.tokens); }
    SharedDrafter& drafter;
    int seed;
    int length = 0;
    int known = 0;
  };
  std::unique_ptr<DraftSession> open() override { return std::make_unique<Session>(*this); }
  void run_step(std::span<const Expansion> asked, bool /*first*/) override {
    int rows = 0;
    for (const Expansion& each : asked) rows += count_of(each.nodes);
    now += kShare * pass_ms(rows);
    steps += 1;
    expansions += count_of(asked);
  }

  int sessions = 0;
};

// Tokens a millisecond for so many clients, which each send one prompt after another.
double serve(const std::shared_ptr<SharedDrafter>& drafter, int clients, Request request) {
  const auto backend = std::make_shared<ScriptedBackend>();
  backend->choices = [](const Segment& pass, int row) {
    return only(truth(pass.position(row) + 1));
  };
  backend->on_pass = [&](const Segment&) { drafter->now += SharedDrafter::pass_ms(backend->rows); };
  Engine engine(ScriptedBackend::model(2 * kVocabulary), backend, {drafter}, 1 << 16,
                [&] { return drafter->now; });
  engine.budget().set_wide(32);
  request.prompt.resize(40);
  const auto add = [&](int at) {
    request.max_tokens = 200 + 37 * (at % 8);
    engine.add(request);
  };
  for (int client = 0; client < clients; ++client) add(client);
  int tokens = 0;
  while (tokens < 1500 * clients) {
    engine.step();
    for (const Engine::Id id : engine.ready()) {
      const Output output = engine.take(id);
      tokens += count_of(output.tokens);
      if (output.finish == Finish::kNotYet) continue;
      engine.cancel(id);
      add(tokens);
    }
  }
  return tokens / drafter->now;
}

double gain_with_clients(int clients, const std::shared_ptr<SharedDrafter>& drafter) {
  Request plain;
  plain.speculate = false;
  return serve(drafter, clients, {}) / serve(std::make_shared<SharedDrafter>(), clients, plain);
}

TEST(four_sequences_share_their_steps_and_gain_a_fifth) {
  const auto drafter = std::make_shared<SharedDrafter>();
  const double gain = gain_with_clients(4, drafter);
  CHECK(gain >= 1.2, gain);
  CHECK(drafter->expansions > 3.5 * drafter->steps, drafter->expansions, " in ", drafter->steps);
}

TEST(a_drafter_that_cannot_pay_in_a_large_batch_costs_under_2_percent) {
  for (const int clients : {8, 12, 16, 31, 32}) {
    const double gain = gain_with_clients(clients, std::make_shared<SharedDrafter>());
    CHECK(gain >= 0.98, gain, " with ", clients, " clients");
  }
}

TEST(a_full_pass_has_nothing_read_or_drafted) {
  const auto drafter = std::make_shared<SharedDrafter>();
  serve(drafter, kMostRunning + 8, {});
  CHECK(drafter->steps == 0 && drafter->tokens_read == 0, drafter->steps, ", ",
        drafter->tokens_read);
}

}  // namespace
}  // namespace kapitsa::testing
