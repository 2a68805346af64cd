#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cache/sequence_cache.h"
#include "draft/drafter.h"
#include "engine/request.h"
#include "engine/sampled_chain.h"
#include "engine/sampler.h"
#include "engine/stop_matcher.h"
#include "model/decoder.h"

namespace kapitsa {

// One request in progress. Between rounds, its cache holds all of its tokens but the anchor.
class Sequence {
 public:
  Sequence(Request request, const Vocabulary& vocabulary, int context, SequenceCache empty);

  const Request& request() const { return request_; }
  std::span<const Token> tokens() const { return tokens_; }
  // The prompt and, after a pause for memory, the reply up to its anchor.
  std::span<const Token> to_read() const { return tokens().first(reading_end_); }
  const Steering& steering() const { return sampler_; }

  bool reading() const { return cache.length() < reading_end_; }
  bool resumed() const { return resumed_; }
  bool rereads_reply() const { return rereads_reply_; }
  bool drafting() const { return !sessions.empty(); }
  bool finished() const { return output.finish != Finish::kNotYet; }
  bool active() const { return !finished() && !failed; }
  int tokens_left() const { return limit_ - static_cast<int>(tokens_.size()); }

  // Chooses where reading pauses for a snapshot, for a cache that cannot be cut later. `parting` is
  // where this prompt left an earlier one.
  void plan_pauses(int parting);
  int next_pause() const;  // or the end of the reading

  // For a sequence that has given up its cache: the reply so far is read after the prompt.
  void plan_rereading();

  std::optional<Draw> plain_draw(int choices) const {
    return sampler_.plain_draw(count_of(tokens_), choices);
  }

  // Emits the tokens of the accepted path, up to a stop or the length limit. Every token of every
  // reply comes through here. `walked` is the result of plain_draw(), if that gave one.
  KfPath accept(const KfTree& tree, const Logits& logits, const KfPath* walked);

  // Leaves the totals and the finish in place.
  Output take_output();

  SequenceCache cache;
  std::vector<std::unique_ptr<DraftSession>> sessions;  // none if it does not speculate
  std::optional<SampledChain> sampled_chain;
  TreeOption usual;  // its latest tree, which the others of a batch plan around
  Output output;
  double added_ms = 0;
  bool running = false;  // it holds memory
  bool failed = false;

 private:
  void emit(Token token, std::span<const float> logits, const TopChoices& top);
  Finish add_text(Token token);

  Request request_;
  const Vocabulary& vocabulary_;
  std::vector<Token> tokens_;
  std::vector<int> pauses_;
  int reading_end_;
  bool resumed_ = false;
  bool rereads_reply_ = false;
  int limit_;
  Sampler sampler_;
  StopMatcher stops_;
  bool trim_space_;
};

// Runs work for which one sequence is to blame.
template <typename Work>
void on_behalf_of(Sequence& sequence, const Work& work) {
  sequence.failed = true;
  work();
  sequence.failed = false;
}

}  // namespace kapitsa
