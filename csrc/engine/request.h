// What goes into the engine for one reply.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/constraint.h"

namespace kapitsa {

inline constexpr int kMostLogprobs = 100;
inline constexpr double kMostBias = 100;

// Applied in this order: the bias, the penalties, the temperature, top_k, top_p, min_p.
struct Sampling {
  double temperature = 0;  // 0 takes the highest logit
  int top_k = 0;           // 0 keeps all
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
  double repetition_penalty = 1;  // for tokens in the prompt or the reply
  double presence_penalty = 0;    // these two, for tokens in the reply
  double frequency_penalty = 0;
  bool ratio_rule = false;  // keeps the distribution, but not the text of a seed
  std::map<Token, double> logit_bias = {};

  bool by_ratio() const { return ratio_rule && temperature > 0; }
};

struct Request {
  std::vector<Token> prompt;
  std::vector<int> boundaries;  // in the prompt, where later prompts are likely to part from it
  Sampling sampling;
  std::shared_ptr<Constraint> constraint;
  std::optional<int> max_tokens;  // the context's end is a limit in any case
  std::vector<Token> end_tokens;
  std::vector<std::string> stop;
  std::map<Token, std::string> special_stops;  // a special token adds no text, so its id is matched
  bool trim_first_space = false;               // for tokenizers that put one before every text
  std::optional<int> logprobs;                 // how many alternatives to report with each token
  bool speculate = true;
  std::optional<int> rows;  // pins the tree size
  bool chain = false;       // no branches
  bool trace = false;
  std::set<Token> stop_token_ids;  // the caller's own end tokens
  int min_tokens = 0;  // no end token or stop starts among so many, unless a constraint demands it
  std::vector<Token> prediction;  // what the caller expects the reply to be
  // By drafter: the prompt in its own tokens, for one with another vocabulary.
  std::map<int, std::vector<Token>> draft_prompts;
  std::string cache_salt;    // only requests with the same one gain from each other
  bool cache_prompt = true;  // if not, it gains from no other request, and none from it
  bool full_draws = false;   // set by the engine: a Draw may have filters and penalties

  // Throws, naming the field, unless such an engine can serve it.
  void check(int vocabulary, int context, bool has_drafters) const;
};

}  // namespace kapitsa
