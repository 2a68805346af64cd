#pragma once

#include <memory>
#include <span>
#include <vector>

#include "cache/sequence_cache.h"
#include "draft/drafter.h"
#include "engine/request.h"
#include "engine/sampler.h"
#include "engine/stop_matcher.h"
#include "model/vocabulary.h"

namespace kapitsa {

// One request in progress. Between rounds, its cache holds all of its tokens but the anchor.
class Sequence {
 public:
  Sequence(Request request, const Vocabulary& vocabulary, int context, SequenceCache empty);

  const Request& request() const { return request_; }
  std::span<const Token> tokens() const { return tokens_; }
  const Steering& steering() const { return sampler_; }

  bool reading_prompt() const { return tokens_.size() == request_.prompt.size(); }
  bool finished() const { return output.finish != Finish::kNotYet; }
  int tokens_left() const { return limit_ - static_cast<int>(tokens_.size()); }

  // Samples the next token from these logits, appends it, and applies the stops and the length
  // limit. Every token of every reply comes through here, with or without speculation.
  Token emit(std::span<const float> logits, const TopChoices& top);

  // Leaves the totals and the finish in place.
  Output take_output();

  SequenceCache cache;
  std::vector<std::unique_ptr<DraftSession>> sessions;  // none if it does not speculate
  Output output;
  double added_ms = 0;

 private:
  Finish add_text(Token token);

  Request request_;
  const Vocabulary& vocabulary_;
  std::vector<Token> tokens_;
  int limit_;
  Sampler sampler_;
  StopMatcher stops_;
  bool trim_space_;
};

}  // namespace kapitsa
