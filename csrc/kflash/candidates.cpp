#include "kflash/candidates.h"

#include <algorithm>

namespace kapitsa {

void Candidates::reset(Token anchor) {
  nodes_.clear();
  revised_.clear();
  nodes_.push_back({.token = anchor, .probability = 1});
}

int Candidates::child_for(int parent, Token token) {
  int child = find_child(parent, token);
  if (child < 0) {
    child = size();
    nodes_.push_back({.token = token,
                      .parent = parent,
                      .depth = nodes_[parent].depth + 1,
                      .next_sibling = nodes_[parent].first_child});
    nodes_[parent].first_child = child;
    if (nodes_[parent].has_forced_child) forbid(child);
  }
  return child;
}

void Candidates::forbid(int node) {
  nodes_[node].verdict = Verdict::kForbidden;
  nodes_[node].probability = 0;
  if (node > 0) nodes_[nodes_[node].parent].has_forbidden_child = true;
}

int Candidates::force(int parent, Token token) {
  const int forced = child_for(parent, token);
  for_each_child(parent, [&](int child) { forbid(child); });
  nodes_[parent].has_forced_child = true;
  nodes_[forced].verdict = Verdict::kForced;
  nodes_[forced].probability = 1;
  return forced;
}

int Candidates::offer(int parent, Token token, int drafter, float raw, float trust) {
  const int child = child_for(parent, token);
  Candidate& node = nodes_[child];
  node.offered |= 1U << drafter;
  node.raw[drafter] = std::max(node.raw[drafter], raw);
  node.claim[drafter] = node.raw[drafter] * trust;
  mark_asked(parent, drafter);
  return child;
}

void Candidates::mark_asked(int node, int drafter) { nodes_[node].asked |= 1U << drafter; }

void Candidates::withdraw(int parent, int drafter) {
  if (!contains(nodes_[parent].asked, drafter)) return;
  for_each_child(parent,
                 [&](int child) { nodes_[child].raw[drafter] = nodes_[child].claim[drafter] = 0; });
  revised_.push_back(parent);
}

int Candidates::find_child(int parent, Token token) const {
  int child = nodes_[parent].first_child;
  while (child >= 0 && nodes_[child].token != token) child = nodes_[child].next_sibling;
  return child;
}

int Candidates::favourite(int parent, int drafter) const {
  int best = -1;
  for_each_uncertain_child(parent, [&](int child) {
    if (!contains(nodes_[child].offered, drafter)) return;
    if (best < 0 || nodes_[child].raw[drafter] >= nodes_[best].raw[drafter]) best = child;
  });
  return best;
}

void Candidates::path_to(int node, std::vector<Token>& path) const {
  path.resize(nodes_[node].depth);
  for (; node > 0; node = nodes_[node].parent) path[nodes_[node].depth - 1] = nodes_[node].token;
}

float Candidates::best_raw(int node) const {
  const bool certain = node == 0 || nodes_[node].verdict == Verdict::kForced;
  return certain ? 1.0F : std::ranges::max(nodes_[node].raw);
}

}  // namespace kapitsa
