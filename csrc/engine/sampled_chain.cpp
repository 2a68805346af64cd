#include "engine/sampled_chain.h"

#include <algorithm>

#include "base/numbers.h"
#include "base/random.h"
#include "kflash/tree.h"

namespace kapitsa {
namespace {

constexpr int kLongest = 16;
constexpr int kRoundsPerProbe = 16;
constexpr double kDecay = 0.97;

}  // namespace

int SampledChain::choose_rows(const PlanRequest& request, const KfBudget& budget,
                              const Batch& others) const {
  if (request.rows) return *request.rows;
  std::array<TreeOption, kLongest> options;
  double weight = 1;
  double expected = others.expected;
  for (int rows = 1; rows <= kLongest; ++rows, weight *= accepted_ / tested_) {
    const Load load = budget.billed(others.load.with(rows, count_of(request.tokens) - 1));
    const double drafting = rows == 1 ? 0 : step_ms_[0] + (rows - 2) * step_ms_[1];
    expected += weight;
    options[rows - 1] = {rows, expected, drafting + budget.cost()(load)};
  }
  const int best = KfBudget::best_of(options, std::nullopt).rows;
  return std::min(rounds_ % kRoundsPerProbe == 0 ? best + 1 : best, request.max_depth + 1);
}

KfTree SampledChain::draft(const PlanRequest& request, const KfBudget& budget, const Batch& others,
                           uint64_t seed, const Clock& clock) {
  const int rows = choose_rows(request, budget, others);
  // A position may be drafted again after a rejection, and must then get a new draw.
  const uint64_t key = mix(mix(kProposalKey, seed), rounds_++);
  proposals_.resize(std::max<size_t>(proposals_.size(), rows));
  candidates_.reset(request.tokens.back());
  KfTree tree = {};
  add_row(tree, request.tokens.back(), -1);

  for (int node = 0; tree.rows < rows;) {
    const int row = tree.rows - 1;
    const double started = clock();
    for (int drafter = 0; drafter < count_of(request.sessions); ++drafter) {
      DraftSession& session = *request.sessions[drafter];
      if (row == 0) session.catch_up(request.tokens);
      session.expand({request.tokens, {&node, 1}, candidates_, drafter, request.steering});
    }
    double& usual = step_ms_[std::min(row, 1)];
    usual += (usual > 0 ? 0.2 : 1) * (clock() - started - usual);

    if (!draw(node, uniform(key, row), proposals_[row])) break;
    node = candidates_.find_child(node, proposals_[row].token);
    candidates_[node].probability = static_cast<float>(accepted_ / tested_);
    add_row(tree, proposals_[row].token, row);
  }
  rows_ = tree.rows;
  return tree;
}

bool SampledChain::draw(int node, double chance, Proposal& proposal) const {
  proposal.probabilities.clear();
  float total = 0;
  candidates_.for_each_child(node, [&](int child) {
    const float weight = candidates_.best_raw(child);
    if (weight > 0) proposal.probabilities.push_back({candidates_[child].token, weight});
    total += weight;
  });
  for (auto& [token, probability] : proposal.probabilities) {
    probability /= total;
    if (chance >= 0) proposal.token = token;
    chance -= probability;
  }
  return total > 0;
}

void SampledChain::observe(int path_length) {
  if (rows_ == 1) return;
  accepted_ = kDecay * accepted_ + path_length - 1;
  tested_ = kDecay * tested_ + std::min(path_length, rows_ - 1);
}

}  // namespace kapitsa
