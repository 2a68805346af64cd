#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "kapitsa/tree.h"

namespace kapitsa {

inline constexpr int kMaxDrafters = 8;

// A bit for each drafter.
using DrafterSet = uint8_t;

constexpr bool contains(DrafterSet set, int drafter) { return ((set >> drafter) & 1) != 0; }

// What a grammar says of a guess. The siblings of a forced one count as forbidden.
enum class Verdict : uint8_t { kUnchecked, kAllowed, kForbidden, kForced };

struct Candidate {
  Token token = kNoToken;
  int parent = -1;
  int depth = 0;
  int first_child = -1;
  int next_sibling = -1;
  DrafterSet offered = 0;                      // who proposed this node
  DrafterSet asked = 0;                        // who was asked for its children
  std::array<float, kMaxDrafters> raw = {};    // each drafter's own probability, given the parent
  std::array<float, kMaxDrafters> claim = {};  // the same, times its trust in itself at that parent
  float probability = 0;                       // the calibrated one; see Acceptance::weigh
  Verdict verdict = Verdict::kUnchecked;
  bool has_forced_child = false;
  bool has_forbidden_child = false;
};

// Every guess of one round, from all drafters, with equal children merged. Node 0 is the anchor.
// The tree that the target checks is the best part of it.
class Candidates {
 public:
  // Starts a round. Keeps its memory, so later rounds allocate nothing.
  void reset(Token anchor);

  // Records that `drafter` expects `token` after `parent`. Returns the child.
  int offer(int parent, Token token, int drafter, float raw, float trust = 1);
  void mark_asked(int node, int drafter);

  // A forbidden node never enters a tree, and a forced one is certain. The budget learns from
  // neither. `force` returns the child.
  void forbid(int node);
  int force(int parent, Token token);

  // Sets a drafter's probabilities for the children of `parent` to zero, before it offers them
  // anew.
  void withdraw(int parent, int drafter);
  // The parents for which that was done since the last call.
  std::vector<int> take_revised() { return std::exchange(revised_, {}); }

  // The child of `parent` that holds `token`, or -1.
  int find_child(int parent, Token token) const;

  // The child that a drafter thinks likeliest, or -1.
  int favourite(int parent, int drafter) const;

  // The tokens after the anchor, down to `node` itself.
  void path_to(int node, std::vector<Token>& path) const;

  // The highest probability that any drafter gave the node; 1 for the anchor.
  float best_raw(int node) const;

  template <typename Visit>
  void for_each_child(int parent, Visit visit) const {
    for (int child = nodes_[parent].first_child; child >= 0; child = nodes_[child].next_sibling) {
      visit(child);
    }
  }

  template <typename Visit>
  void for_each_uncertain_child(int parent, Visit visit) const {
    if (nodes_[parent].has_forced_child) return;
    for_each_child(parent, [&](int child) {
      if (nodes_[child].verdict != Verdict::kForbidden) visit(child);
    });
  }

  // Follows the target's choices from the anchor. Calls visit(node, choice) for each node that they
  // reach, whose children were therefore put to the test.
  template <typename Visit>
  void for_each_tested(std::span<const Token> choices, Visit visit) const {
    int node = 0;
    for (const Token choice : choices) {
      if (node < 0) break;
      visit(node, choice);
      node = find_child(node, choice);
    }
  }

  int size() const { return static_cast<int>(nodes_.size()); }
  const Candidate& operator[](int node) const { return nodes_[node]; }
  Candidate& operator[](int node) { return nodes_[node]; }

 private:
  int child_for(int parent, Token token);

  std::vector<Candidate> nodes_;
  std::vector<int> revised_;
};

}  // namespace kapitsa
