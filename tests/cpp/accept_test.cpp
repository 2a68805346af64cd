// Keyed sampling and the accept walk, as a backend runs them.
#include "operands.h"

namespace kapitsa::testing {
namespace {

constexpr int kPosition = 1000;

// Finds a seed that gives one of these tokens a noise that only the far tail holds.
uint64_t seed_with_noise_above(double least, int tokens) {
  for (uint64_t seed = 0;; ++seed) {
    const GumbelNoise noise(seed, kPosition);
    for (Token token = 0; token < tokens; ++token) {
      if (noise.bound(token) > least && noise(token) > least) return seed;
    }
  }
}

KfPath accepted(Backend& backend, const KfTree& tree, Table& logits, const Draw& draw) {
  const Operand<TopChoices> top(tree.rows);
  const Operand<KfPath> path(1);
  backend.top_choices(logits.rows(), draw.choices, top.data());
  backend.accept(tree, logits.rows(), top.data(), draw, path.data());
  backend.finish();
  return path[0];
}

Token exact_choice(const Table& logits, int row, int depth, const Draw& draw) {
  const GumbelNoise noise(draw.seed, draw.position + depth);
  Vector values = logits.part(row, 0, draw.choices);
  for (Token token = 0; draw.temperature > 0 && token < draw.choices; ++token) {
    values[token] = values[token] / draw.temperature + noise(token);
  }
  return static_cast<Token>(std::ranges::max_element(values) - values.begin());
}

// The tree is given the target's choices along the path to its last row, so the walk must get
// there.
TEST(the_accept_walk_follows_keyed_samples_to_a_leaf) {
  for_each_backend([](Backend& backend) {
    Random random(7);
    for (const auto& [rows, choices] : {std::pair{1, 1}, {64, 37}, {7, 2051}}) {
      for (const double temperature : {0.0, 1e-60, 0.3, 1.0, 50.0}) {
        const Draw draw = {temperature, mix(0, random.below(1000)), kPosition, choices};
        Table logits = random_table(random, rows, choices + 2, 3);
        logits.rows().data[choices] = 99;  // never drawn
        KfTree tree = random.tree(rows, 1);
        std::fill_n(tree.token, rows, choices + 1);
        KfPath path = path_to(tree, rows - 1);
        for (int depth = 0; depth < path.length; ++depth) {
          if (depth > 0) tree.token[path.row[depth]] = path.next;
          path.next = exact_choice(logits, path.row[depth], depth, draw);
        }
        const KfPath actual = accepted(backend, tree, logits, draw);
        CHECK(actual.length == path.length && actual.next == path.next &&
                  std::equal(path.row, path.row + path.length, actual.row),
              rows, " rows at temperature ", temperature);
      }
    }
  });
}

// The logits cancel the noise, but for a small lead for one token, so any error in any token's
// noise shows. Values below 32 round by 16 kRounding, and each side of a comparison does so under 8
// times.
TEST(the_noise_is_accurate_to_single_precision_even_in_its_tail) {
  constexpr int kTokens = 500;
  constexpr double kLead = 2 * 8 * 16 * kRounding;
  const uint64_t seed = seed_with_noise_above(13, kTokens);
  const GumbelNoise noise(seed, kPosition);
  std::vector<float> cancelling(kTokens);
  for (Token token = 0; token < kTokens; ++token) cancelling[token] = -noise(token);
  const auto [luckiest, unluckiest] = std::ranges::minmax_element(cancelling);

  for_each_backend([&, first = luckiest, second = unluckiest](Backend& backend) {
    for (const auto leader : {first - cancelling.begin(), second - cancelling.begin(), 0L}) {
      Table logits(cancelling, kTokens);
      logits.rows().data[leader] += kLead;
      const KfPath path =
          accepted(backend, Random(0).tree(1, 1), logits, {1, seed, kPosition, kTokens});
      CHECK(path.next == leader, "drew ", path.next, ", not ", leader);
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
