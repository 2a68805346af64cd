#include "kflash/guesses.h"

#include <array>

#include "base/check.h"
#include "base/numbers.h"
#include "kflash/tree_builder.h"

namespace kapitsa {
namespace {

Candidates to_candidates(const Guesses& guesses, int context) {
  const KfTree& tree = guesses.tree;
  require(context >= 0, "context must not be negative, but is ", context);
  require(count_of(guesses.probabilities) == tree.rows, "the tree has ", tree.rows,
          " rows, but there are ", guesses.probabilities.size(), " draft probabilities");
  Candidates candidates;
  candidates.reset(tree.token[0]);
  std::array<int, kMaxTreeRows> nodes = {};
  for (int row = 1; row < tree.rows; ++row) {
    const float probability = guesses.probabilities[row];
    require(probability >= 0 && probability <= 1, "the draft probability of row ", row,
            " must be from 0 to 1, not ", probability);
    nodes[row] = candidates.offer(nodes[tree.parent[row]], tree.token[row], 0, probability);
  }
  return candidates;
}

}  // namespace

Guesses prune(KfBudget& budget, const Guesses& guesses, int context) {
  Candidates candidates = to_candidates(guesses, context);
  for (int node = 0; node < candidates.size(); ++node) budget.acceptance().weigh(candidates, node);
  TreeBuilder builder;
  builder.build(candidates, budget.allowed_rows().back());

  Guesses kept = {builder.tree(budget.choose(builder.weights(), context, 0)), {}};
  for (int row = 0; row < kept.tree.rows; ++row) {
    kept.probabilities.push_back(candidates.best_raw(builder.node(row)));
  }
  return kept;
}

void observe(KfBudget& budget, const Guesses& guesses, std::span<const int> path, int context,
             double ms) {
  const KfTree& tree = guesses.tree;
  require(ms > 0 && ms < 1e9, "a round's time must be positive and finite, not ", ms / 1000, " s");
  require(!path.empty() && path[0] == 0, "a path starts at row 0");
  std::vector<Token> choices;
  for (size_t at = 1; at < path.size(); ++at) {
    require(path[at] > 0 && path[at] < tree.rows && tree.parent[path[at]] == path[at - 1], "row ",
            path[at], " of the path is not a child of row ", path[at - 1]);
    choices.push_back(tree.token[path[at]]);
  }
  choices.push_back(kNoToken);  // whatever came next, no child held it
  budget.observe(to_candidates(guesses, context),
                 {.choices = choices, .rows = tree.rows, .context = context, .verify_ms = ms});
}

}  // namespace kapitsa
