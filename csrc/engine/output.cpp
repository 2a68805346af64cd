#include "engine/output.h"

namespace kapitsa {

void RoundTrace::describe(const Candidates& candidates) {
  std::array<int, kMaxTreeRows> nodes = {};
  for (int row = 1; row < tree.rows; ++row) {
    const int node = nodes[row] = candidates.find_child(nodes[tree.parent[row]], tree.token[row]);
    draft_probabilities[row] = candidates.best_raw(node);
    calibrated[row] = candidates[node].probability;
    proposers[row] = candidates[node].offered;
  }
}

void Progress::count_guesses(const Candidates& candidates, std::span<const Token> choices) {
  candidates.for_each_tested(choices, [&](int node, Token choice) {
    for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
      const int favourite = candidates.favourite(node, drafter);
      if (favourite < 0) continue;
      ++tested[drafter];
      if (candidates[favourite].token == choice) ++right[drafter];
    }
  });
}

}  // namespace kapitsa
