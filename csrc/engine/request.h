// What goes into the engine for one reply, and what comes out.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "kapitsa/tree.h"

namespace kapitsa {

// Applied in this order: the penalties, the temperature, top_k, top_p, min_p.
struct Sampling {
  double temperature = 0;  // 0 takes the highest logit
  int top_k = 0;           // 0 keeps all
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
  double repetition_penalty = 1;  // for tokens in the prompt or the reply
  double presence_penalty = 0;    // these two, for tokens in the reply
  double frequency_penalty = 0;
};

struct Request {
  std::vector<Token> prompt;
  Sampling sampling;
  std::optional<int> max_tokens;  // the context's end is a limit in any case
  std::vector<Token> end_tokens;
  std::vector<std::string> stop;
  bool trim_first_space = false;  // for tokenizers that put one before every text
  std::optional<int> logprobs;    // how many alternatives to report with each token
  bool speculate = true;
  std::optional<int> rows;  // pins the tree size
  bool trace = false;

  // Throws, naming the field, unless such an engine can serve it.
  void check(int vocabulary, int context, bool has_drafters) const;
};

// From the model's own distribution, before penalties, temperature and filters.
struct TokenLogprob {
  float logprob = 0;
  std::vector<std::pair<Token, float>> top;
};

struct RoundTrace {
  KfTree tree = {};
  std::vector<float> draft_probabilities;
  KfPath path = {};
  double ms = 0;
};

enum class Finish : uint8_t { kNotYet, kStop, kLength };

// Totals for the reply so far. The two moments count from when the request was added.
struct Progress {
  int rounds = 0;
  int drafted = 0;
  int accepted = 0;
  double prefill_ms = 0;
  double draft_ms = 0;
  double verify_ms = 0;
  double first_token_ms = 0;
  double last_token_ms = 0;
};

// What has been produced since it was last taken.
struct Output {
  std::vector<Token> tokens;
  std::string text;  // bytes that cannot be part of a stop string; may end inside a character
  std::vector<TokenLogprob> logprobs;
  std::vector<RoundTrace> rounds;
  Finish finish = Finish::kNotYet;
  Progress progress;
};

}  // namespace kapitsa
