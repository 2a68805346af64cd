// What comes out of the engine for one reply.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "kflash/candidates.h"
#include "kflash/row_allocation.h"

namespace kapitsa {

// From the model's own distribution, before penalties, temperature and filters.
struct TokenLogprob {
  float logprob = 0;
  std::vector<std::pair<Token, float>> top;
};

struct RoundTrace {
  RoundTrace(const KfTree& verified, const KfPath& accepted, double round_ms)
      : tree(verified),
        path(accepted),
        ms(round_ms),
        draft_probabilities(tree.rows, 1),
        calibrated(tree.rows, 1),
        proposers(tree.rows) {}

  // Fills in the three lists, for a tree that was made from these.
  void describe(const Candidates& candidates);

  KfTree tree;
  KfPath path;
  double ms;
  std::vector<float> draft_probabilities;  // these three for each row, given its parent
  std::vector<float> calibrated;
  std::vector<DrafterSet> proposers;
  std::vector<TreeOption> sizes;  // that the tree could have had, alone in the pass
};

enum class Finish : uint8_t { kNotYet, kStop, kLength };

// Totals for the reply so far. The two moments count from when the request was added. Sequences
// that share a pass each count all of its time.
struct Progress {
  int cached = 0;
  int rounds = 0;
  int drafted = 0;
  int accepted = 0;
  int prediction_accepted = 0;  // of the prediction's tokens, those that have appeared in the reply
  int prediction_rejected = 0;
  double prefill_ms = 0;
  double draft_ms = 0;
  double verify_ms = 0;
  double first_token_ms = 0;
  double last_token_ms = 0;

  // For each drafter: how often its first choice was put to the test, and how often it was right.
  std::array<int, kMaxDrafters> tested = {};
  std::array<int, kMaxDrafters> right = {};

  void count_guesses(const Candidates& candidates, std::span<const Token> choices);
};

// What has been produced since it was last taken.
struct Output {
  std::vector<Token> tokens;
  std::string text;  // bytes that cannot be part of a stop string; may end inside a character
  std::vector<TokenLogprob> logprobs;
  std::vector<RoundTrace> rounds;
  Finish finish = Finish::kNotYet;
  std::string stop;  // the stop string that ended it, if one did
  Progress progress;
};

}  // namespace kapitsa
