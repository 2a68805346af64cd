#include "engine/growing_tree.h"

#include <algorithm>

#include "base/numbers.h"

namespace kapitsa {
namespace {

constexpr double kLeastWeight = 0.03;  // of a node whose children are worth asking for

}  // namespace

void GrowingTree::restart(Sequence& sequence, int most_rows) {
  sequence_ = &sequence;
  constraint_ = sequence.request().constraint.get();
  most_rows_ = sequence.request().rows.value_or(most_rows);
  horizon_ = most_rows_ - 1;
  candidates_.reset(sequence.tokens().back());
  marked_.clear();
  rebuild();
}

void GrowingTree::rebuild() { builder_.build(candidates_, most_rows_, sequence_->request().chain); }

void GrowingTree::mark(int rows) {
  marked_.clear();
  for (int row = 0; row < rows; ++row) marked_.push_back(builder_.node(row));
}

double GrowingTree::marked_tokens() const {
  double tokens = 0;
  for (const int node : marked_) {
    double weight = 1;
    for (int at = node; at > 0; at = candidates_[at].parent) weight *= candidates_[at].probability;
    tokens += weight;
  }
  return tokens;
}

bool GrowingTree::find_frontier(int drafter) {
  const bool pinned = sequence_->request().rows.has_value();
  frontier_.clear();
  need_ = 0;
  for (int row = 0; row < std::min(horizon_, builder_.size()); ++row) {
    const int node = builder_.node(row);
    const double weight = builder_.weights()[row];
    if (contains(candidates_[node].asked, drafter)) continue;
    if (!pinned && (weight < kLeastWeight || candidates_[node].depth >= max_depth())) continue;
    double unguessed = 1;
    candidates_.for_each_child(node,
                               [&](int child) { unguessed -= candidates_[child].probability; });
    need_ += weight * std::max(unguessed, 0.0);
    frontier_.push_back(node);
  }
  return !frontier_.empty();
}

Expansion GrowingTree::expansion(int drafter) {
  Expansion expansion = sequence_->expansion(drafter, frontier_, candidates_);
  if (sequence_->request().chain) expansion.chain_rows = sequence_->request().rows;
  return expansion;
}

void GrowingTree::take_answer(int drafter, const Acceptance& acceptance) {
  for (const int node : frontier_) {
    candidates_.mark_asked(node, drafter);
    acceptance.weigh(candidates_, node);
  }
  for (const int node : candidates_.take_revised()) acceptance.weigh(candidates_, node);
  rebuild();
}

// The unchecked rows up to the horizon, parents first. Where one guess was forbidden, its siblings
// probably are too. They would move up and cost a question each, so they are included at once.
std::vector<int> GrowingTree::nodes_to_check() const {
  std::vector<int> nodes;
  const auto include = [&](int node) {
    if (candidates_[node].verdict != Verdict::kUnchecked || count_of(nodes) == kMaxTreeRows) return;
    if (std::ranges::find(nodes, node) == nodes.end()) nodes.push_back(node);
  };
  for (int row = 0; row < std::min(horizon_ + 1, builder_.size()); ++row) {
    include(builder_.node(row));
  }
  for (int at = count_of(nodes) - 1; at >= 0; --at) {
    const int parent = candidates_[nodes[at]].parent;
    if (parent >= 0 && candidates_[parent].has_forbidden_child) {
      candidates_.for_each_child(parent, include);
    }
  }
  return nodes;
}

bool GrowingTree::apply_constraint() {
  if (constraint_ == nullptr) return false;
  const std::vector<int> unchecked = nodes_to_check();
  if (unchecked.empty()) return false;
  std::vector<std::vector<Token>> paths;
  for (const int node : unchecked) candidates_.path_to(node, paths.emplace_back());

  std::vector<Constraint::Continuation> answers;
  on_behalf_of(*sequence_, [&] { answers = constraint_->look_ahead(paths); });
  if (answers.size() != paths.size()) {
    constraint_ = nullptr;
    return false;
  }
  for (size_t at = 0; at < answers.size(); ++at) {
    int node = unchecked[at];
    const Constraint::Continuation& forced = answers[at];
    if (candidates_[node].verdict != Verdict::kUnchecked) continue;  // by an ancestor's answer
    if (!forced) {
      candidates_.forbid(node);
      continue;
    }
    candidates_[node].verdict = Verdict::kAllowed;
    for (const Token token : *forced) {
      if (candidates_[node].depth >= std::min(max_depth(), kMaxTreeRows)) break;
      node = candidates_.force(node, token);
    }
  }
  rebuild();
  return true;
}

}  // namespace kapitsa
