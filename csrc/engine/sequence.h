#pragma once

#include <algorithm>
#include <array>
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
  // Only the scheduler changes it, except to kFailed.
  enum class State : uint8_t {
    kWaiting,    // for its first turn, or for memory
    kPrefill,    // its prompt is going through the model, chunk by chunk
    kDecode,     // it gets a tree in every pass
    kPreempted,  // it gave up its memory, and waits to be prefilled again
    kFinished,
    kFailed,
  };

  Sequence(Request request, const Model& model, int context, SequenceCache empty);

  const Request& request() const { return request_; }
  // Keys that were turned by one of LongRoPE's tables are of no use under the other.
  CacheScope scope() const { return {long_rope_ ? mix(scope_.key, 1) : scope_.key, scope_.shared}; }
  std::span<const Token> tokens() const { return tokens_; }
  // The prompt and, after a preemption, the reply up to its anchor. The anchor is left to a round,
  // so that each later token still comes from one.
  std::span<const Token> prefill_tokens() const {
    return tokens().first(std::max(request_.prompt.size(), tokens_.size() - 1));
  }
  // A request to one of its sessions for the children of these nodes.
  Expansion expansion(int drafter, std::span<const int> nodes, Candidates& candidates) const {
    return {*sessions[drafter], tokens_, nodes, candidates, drafter, sampler_};
  }

  bool queued() const { return state == State::kWaiting || state == State::kPreempted; }
  bool running() const { return state == State::kPrefill || state == State::kDecode; }
  bool drafting() const { return !sessions.empty(); }
  bool sized_by_budget() const { return drafting() && !request_.rows && !sampled_chain; }
  bool has_reply() const { return tokens_.size() > request_.prompt.size(); }
  bool reached_end() const { return output.finish != Finish::kNotYet; }
  int tokens_left() const { return limit_ - static_cast<int>(tokens_.size()); }

  // See Model::short_context. A text that has outgrown the short table must be prefilled again.
  bool long_rope() const { return long_rope_; }
  bool outgrown() const { return !long_rope_ && count_of(tokens_) > short_context_; }
  void choose_rope() { long_rope_ = count_of(tokens_) > short_context_; }

  // One for each drafter, and then one for the prediction, unless it does not speculate. The prefix
  // cache may replace them before they begin.
  void open_sessions(std::span<const std::shared_ptr<Drafter>> drafters);
  void begin_sessions(bool may_keep_text);

  // Chooses where the prefill stops for a snapshot, for a cache that cannot be cut later.
  // `branch_points` are where this prompt departs from others.
  void plan_checkpoints(std::vector<int> branch_points);
  int next_checkpoint() const;  // or the end of the prefill

  std::optional<Draw> plain_draw(int choices) const {
    return sampler_.plain_draw(count_of(tokens_), choices);
  }

  KfPath walk(const KfTree& tree, const Logits& logits) {
    return sampler_.walk(tree, logits, count_of(tokens_), proposals());
  }

  // Emits the tokens of the accepted path, up to a stop or the length limit. Every token of every
  // reply comes through here. `walked` is the path from plain_draw() or walk(), if either was used.
  KfPath accept(const KfTree& tree, const Logits& logits, const KfPath* walked);

  // Leaves the totals and the finish in place.
  Output take_output();

  State state = State::kWaiting;
  SequenceCache cache;
  std::array<Backlog, kMaxDrafters> backlogs = {};
  std::vector<std::unique_ptr<DraftSession>> sessions;  // none if it does not speculate
  std::unique_ptr<SampledChain> sampled_chain;
  // The size of its latest tree. Other sequences assume it when they choose their chains' lengths.
  TreeOption usual;
  Output output;
  double added_ms = 0;

 private:
  std::span<const Proposal> proposals() const {
    return sampled_chain ? sampled_chain->proposals() : std::span<const Proposal>();
  }
  void emit(Token token, std::span<const float> logits, const TopChoices& top);
  Finish add_text(Token token);
  void count_predicted();

  Request request_;
  CacheScope scope_;
  const Vocabulary& vocabulary_;
  std::vector<Token> tokens_;
  std::vector<int> checkpoints_;
  int limit_;
  int short_context_;
  bool long_rope_ = false;
  Sampler sampler_;
  StopMatcher stops_;
  bool trim_space_;
};

// Runs work whose failure these sequences cannot survive.
template <typename Work>
void on_behalf_of(std::span<Sequence* const> sequences, const Work& work) {
  try {
    work();
  } catch (...) {
    for (Sequence* sequence : sequences) sequence->state = Sequence::State::kFailed;
    throw;
  }
}

template <typename Work>
void on_behalf_of(Sequence& sequence, const Work& work) {
  on_behalf_of(std::array{&sequence}, work);
}

}  // namespace kapitsa
