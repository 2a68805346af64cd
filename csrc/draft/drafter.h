#pragma once

#include <array>
#include <memory>
#include <span>

#include "backend/views.h"
#include "kflash/candidates.h"

namespace kapitsa {

// What the sampler will do to the target's logits: its penalties and its keyed noise. A drafter
// that does the same to its own guesses right more often, and cannot affect the output.
class Steering {
 public:
  virtual ~Steering() = default;
  virtual float steer(Token token, float logit, int position) const = 0;

  // How likely each of these choices is to be the token at `position`. Without penalties or noise,
  // that is their softmax probability.
  std::array<float, kTopChoices> probabilities(const TopChoices& top, int position) const;
};

// A request for the children of some nodes.
struct Expansion {
  std::span<const Token> tokens;  // the sequence so far; the last one is the anchor
  std::span<const int> nodes;     // parents before children, and none asked for before
  Candidates& candidates;
  int drafter;
  const Steering& steering;

  void offer(int parent, Token token, float probability) const {
    candidates.offer(parent, token, drafter, probability);
  }

  // Where in the sequence a child of this node would stand.
  int child_position(int node) const {
    return static_cast<int>(tokens.size()) + candidates[node].depth;
  }
};

// A finished round.
struct Commit {
  std::span<const Token> tokens;  // the sequence, now with this round's tokens
  const KfTree& tree;
  const KfPath& path;
  std::span<const TopChoices> top;  // the target's, for every row
};

// A drafter's state for one sequence. In a round it gets catch_up() and then any number of
// expand() calls, or neither if the budget passes it over, and in the end commit().
class DraftSession {
 public:
  virtual ~DraftSession() = default;

  // Reads whatever it has not seen of the sequence. Also called as the prompt goes by.
  virtual void catch_up(std::span<const Token> tokens) = 0;
  virtual void expand(const Expansion& expansion) = 0;
  virtual void commit(const Commit& commit) = 0;
};

// Belongs to one engine, and outlives its sessions. It offers only ids that the target has.
class Drafter {
 public:
  virtual ~Drafter() = default;
  virtual std::unique_ptr<DraftSession> open() = 0;
};

}  // namespace kapitsa
