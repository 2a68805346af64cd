#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "backend/backend.h"
#include "base/check.h"
#include "cache/archive.h"
#include "cache/memory_region.h"
#include "cache/scope.h"
#include "cache/sequence_cache.h"
#include "kflash/candidates.h"

namespace kapitsa {

inline constexpr float kHugeLogit = 3e38F;

// A drafter that is sound in itself, but not for this target.
class Misfit : public Error {
 public:
  using Error::Error;
};

template <typename... Parts>
void require_fit(bool condition, const Parts&... parts) {
  if (!condition) fail<Misfit>(parts...);
}

// Some of the tokens that might come at one position, as a drafter scores them.
struct Scores {
  std::span<const Token> tokens;  // at most kMostRanks; kNoToken is skipped
  std::span<const float> logits;
  float log_total;  // of the softmax, which may cover more tokens than these
};

inline Scores scores_of(const TopChoices& top) { return {top.token, top.logit, top.log_total}; }

// What the sampler will do to the target's logits: its penalties, filters and keyed noise. A
// drafter that does the same to its own guesses right more often, and cannot affect the output.
class Steering {
 public:
  virtual ~Steering() = default;
  virtual float steer(Token token, float logit, int position) const = 0;

  // The lowest of these logits that its filters would let through.
  virtual float cutoff(const Scores& /*scores*/) const { return -kHugeLogit; }

  // As much of it as a backend can do alone, for a drafter that runs ahead of the host.
  virtual std::optional<Draw> likely_draw(int /*position*/) const { return std::nullopt; }

  // How likely each of these choices is to be the token at `position`. Without penalties or noise,
  // that is their softmax probability.
  std::array<float, kMostRanks> probabilities(const Scores& scores, int position) const;
};

class DraftSession;

// A request to one sequence's session for the children of some nodes.
struct Expansion {
  DraftSession& session;
  std::span<const Token> tokens;  // the sequence so far; the last one is the anchor
  std::span<const int> nodes;     // parents before children, and none asked for before
  Candidates& candidates;
  int drafter;
  const Steering& steering;
  std::optional<int> chain_rows = std::nullopt;  // if the request pins the tree to such a chain

  // For a drafter, which knows the type of the sessions that it opens.
  template <typename Session>
  Session& own() const {
    return dynamic_cast<Session&>(session);
  }

  void offer(int parent, Token token, float probability) const {
    candidates.offer(parent, token, drafter, probability);
  }

  // Steers the scores and offers those below `vocabulary`. `trust` is as in Candidate::claim.
  void offer(int parent, const Scores& scores, int vocabulary, float trust = 1) const;

  // Where in the sequence a child of this node would stand.
  int child_position(int node) const {
    return static_cast<int>(tokens.size()) + candidates[node].depth;
  }
};

// What the target computed for positions that have just become part of the sequence.
struct Features {
  std::span<const Token> tokens;  // at those positions
  Rows states;                // of the whole pass: the target layers' hidden states, side by side
  std::span<const int> rows;  // where in them each position is
};

// What a sequence starts from.
struct DraftPrompt {
  std::span<const Token> tokens;
  std::span<const Token> own;  // the same by the drafter's tokenizer and template; may be empty
  const SequenceCache* cache = nullptr;  // the target's, for as long as the session lasts
  CacheScope scope = {};  // of all that the drafter remembers from other sequences, or for them
  bool may_keep_text = false;  // beyond this sequence; so only where the prefix cache may
};

// A finished round.
struct Commit {
  std::span<const Token> tokens;  // the sequence, now with this round's tokens
  const KfTree& tree;
  const KfPath& path;
  std::span<const TopChoices> top;  // the target's, for every row
};

// A drafter's state for one sequence. In a round it gets catch_up() and then any number of
// expand() calls, or neither if the budget passes it over, and in the end observe() and commit().
class DraftSession {
 public:
  virtual ~DraftSession() = default;

  // Called once, before any other call for a sequence. The session may be a fork of another's.
  virtual void begin(const DraftPrompt& /*prompt*/) {}

  // Reads whatever it has not seen of the sequence. Also called as the prompt goes by.
  virtual void catch_up(std::span<const Token> tokens) = 0;
  // How many tokens catch_up() would have to read now, if reading them takes it long.
  virtual int unread() const { return 0; }
  // Offers the children, after the drafter's run_step().
  virtual void expand(const Expansion& expansion) = 0;
  virtual void commit(const Commit& commit) = 0;

  // For a drafter with target layers: gets every position once and in order, the prompt's too.
  virtual void observe(const Features& /*features*/) {}

  // For the prefix cache: a session that knows the first `length` positions, with nothing pending.
  // Null if a new session will do. `length` is all of them unless the drafter rewinds.
  virtual std::unique_ptr<DraftSession> fork(int /*length*/) { return nullptr; }
  virtual void list(MemoryRegions& /*regions*/) const {}

  // For the cache on disk: a fork saves itself, and a new session loads that. One that forks needs
  // both.
  virtual void save(ArchiveWriter& /*archive*/) { fail("this drafter cannot be saved"); }
  virtual void load(ArchiveReader& /*archive*/) {}
};

// Belongs to one engine, and outlives its sessions. It offers only ids that the target has.
class Drafter {
 public:
  // What a session holds that the prefix cache must keep: nothing, state that can be cut back to
  // any length, such as keys and values, or state that cannot, such as a recurrent layer's.
  enum class Memory : uint8_t { kNone, kRewinds, kFixed };

  virtual ~Drafter() = default;
  virtual std::unique_ptr<DraftSession> open() = 0;
  virtual Memory memory() const { return Memory::kNone; }

  // The work that the sequences of a step share, which for a model is one pass. Each of their
  // sessions then gets its expand(). Sequences that draft together all take part in the `first`
  // step, and some of them in each later one. No other session is called in between, so what a
  // step computes may stay in the drafter's memory until the next first step.
  virtual void run_step(std::span<const Expansion> /*expansions*/, bool /*first*/) {}

  // What a session's keys, values and recurrent state take once it has read so many tokens.
  virtual int64_t session_bytes(int64_t /*tokens*/) const { return 0; }

  // The target's layers whose hidden states it reads; see Capture.
  virtual std::span<const int> target_layers() const { return {}; }
};

}  // namespace kapitsa
