// The planner and the budget, with scripted drafters on a simulated machine.
#include "engine/planner.h"

#include <algorithm>
#include <set>
#include <utility>

#include "harness.h"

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
class ScriptedSession final : public DraftSession {
 public:
  ScriptedSession(Script script, float claim, int siblings, double& now)
      : script_(std::move(script)), claim_(claim), siblings_(siblings), now_(now) {}

  void catch_up(std::span<const Token> /*tokens*/) override {}
  void commit(const Commit& /*commit*/) override {}
  void expand(const Expansion& expansion) override {
    now_ += kStepMs;
    for (const int node : expansion.nodes) {
      expansion.offer(node, script_(expansion.child_position(node)), claim_);
      for (int i = 1; i <= siblings_; ++i) expansion.offer(node, wrong(kMaxDrafters + i), 0.001F);
    }
  }

 private:
  Script script_;
  float claim_;
  int siblings_;
  double& now_;
};

class NoSteering final : public Steering {
 public:
  float steer(Token /*token*/, float logit, int /*position*/) const override { return logit; }
};

// The engine's round, with a formula in place of the target's pass.
class Simulation {
 public:
  explicit Simulation(std::optional<int> pinned = {}) : pinned_(pinned) {}

  void add_drafter(Script script, float claim, int siblings = 0) {
    sessions_.push_back(
        std::make_unique<ScriptedSession>(std::move(script), claim, siblings, now_));
  }

  KfTree plan() {
    const double started = now_;
    planner_.grow({.tokens = tokens_,
                   .sessions = sessions_,
                   .steering = steering_,
                   .rows = pinned_,
                   .max_depth = kMaxTreeRows,
                   .first_round = position() == 1});
    return planner_.tree(
        pinned_ ? *pinned_ : budget.choose(planner_.weights(), position() - 1, now_ - started));
  }

  // Returns how many tokens it emitted.
  int round() {
    const double started = now_;
    const int context = position() - 1;
    const KfTree tree = plan();
    const double drafted = now_;
    sizes.insert(tree.rows);
    now_ += kPassMs + kRowMs * (tree.rows - 1);
    const KfPath path =
        kf_accept(tree, [&](int) { return tokens_.emplace_back(truth(position())); });
    budget.observe(candidates(), {.choices = std::span(tokens_).last(path.length),
                                  .rows = tree.rows,
                                  .context = context,
                                  .draft_ms = drafted - started,
                                  .verify_ms = now_ - drafted,
                                  .pinned = pinned_.has_value(),
                                  .expected = planner_.expected(tree.rows)});
    return path.length;
  }

  // Emits at least this many tokens. Returns their speed as a multiple of plain decoding's.
  double run(int tokens) {
    const double started = now_;
    int emitted = 0;
    while (emitted < tokens) emitted += round();
    return emitted * kPassMs / (now_ - started);
  }

  int position() const { return count_of(tokens_); }
  const Candidates& candidates() const { return planner_.candidates(); }

  KfBudget budget;
  std::set<int> sizes;  // of the trees so far

 private:
  std::optional<int> pinned_;
  double now_ = 0;
  Clock clock_ = [this] { return now_; };
  Planner planner_{budget, clock_};
  NoSteering steering_;
  std::vector<std::unique_ptr<DraftSession>> sessions_;
  std::vector<Token> tokens_ = {truth(0)};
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
      if (tiled) simulation.budget.set_rows(std::vector{8, 16, 32});
      simulation.add_drafter(right_with(1, 0), claim, tiled ? 31 : 0);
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

TEST(only_the_backends_row_counts_are_chosen) {
  const std::vector<int> counts = {8, 16, 32};
  std::set<int> used;
  for (const double accuracy : {0.0, 0.5, 0.8, 1.0}) {
    Simulation simulation;
    simulation.budget.set_rows(counts);
    simulation.add_drafter(right_with(accuracy, 0), 0.8F, 31);  // enough to fill any tree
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
  const KfTree tree = simulation.plan();
  CHECK(tree.rows == 4, tree.rows);
  for (int row = 1; row < tree.rows; ++row) {
    CHECK(tree.parent[row] == row - 1 && tree.token[row] == truth(row), "row ", row);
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
    simulation.budget.acceptance().weigh(candidates, 0);
    return candidates[1].probability;
  };
  // These make different mistakes, so they agree only on the truth.
  const float independent = rate_when_agreeing(right_with(0.5, 0), right_with(0.5, 1));
  CHECK(independent > 0.9, independent);
  const float twins = rate_when_agreeing(right_with(0.5, 0), right_with(0.5, 0));
  CHECK_NEAR(twins, 0.5, 3 * 0.5 / std::sqrt(200), "three standard errors of 200 recent outcomes");
}

}  // namespace
}  // namespace kapitsa::testing
