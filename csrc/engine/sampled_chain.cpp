#include "engine/sampled_chain.h"

#include <algorithm>
#include <utility>

#include "base/numbers.h"
#include "base/random.h"
#include "engine/shared_step.h"
#include "kflash/tree.h"

namespace kapitsa {
namespace {

constexpr int kLongest = 16;
constexpr int kRoundsPerProbe = 16;
constexpr double kDecay = 0.97;

}  // namespace

int SampledChain::choose_rows(const Sequence& sequence, const KfBudget& budget,
                              const Batch& others) const {
  if (const std::optional<int> pinned = sequence.request().rows) return *pinned;
  std::array<TreeOption, kLongest> options;
  double weight = 1;
  double expected = others.expected;
  for (int rows = 1; rows <= kLongest; ++rows, weight *= accepted_ / tested_) {
    const Load load = budget.billed(others.load.with(rows, sequence.cache.length()));
    const double drafting = rows == 1 ? 0 : step_ms_[0] + (rows - 2) * step_ms_[1];
    expected += weight;
    options[rows - 1] = {rows, expected, drafting + budget.cost()(load)};
  }
  const int best = KfBudget::best_of(options, std::nullopt).rows;
  return std::min(rounds_ % kRoundsPerProbe == 0 ? best + 1 : best, sequence.tokens_left());
}

void SampledChain::restart(const Sequence& sequence, const KfBudget& budget, const Batch& others) {
  wanted_rows_ = choose_rows(sequence, budget, others);
  // A position may be drafted again after a rejection, and must then get a new draw.
  key_ = mix(mix(kProposalKey, sequence.request().sampling.seed), rounds_++);
  proposals_.clear();
  candidates_.reset(sequence.tokens().back());
  last_node_ = tree_.rows = 0;
  add_row(tree_, sequence.tokens().back(), -1);
}

void SampledChain::grow(std::vector<Sequence*> sequences,
                        std::span<const std::shared_ptr<Drafter>> drafters, const Clock& clock) {
  for (bool first = true;; first = false) {
    std::erase_if(sequences, [](const Sequence* sequence) {
      return sequence->sampled_chain->tree_.rows >= sequence->sampled_chain->wanted_rows_;
    });
    if (sequences.empty()) return;
    const double started = clock();
    for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
      SharedStep step;
      for (Sequence* sequence : sequences) {
        if (drafter >= count_of(sequence->sessions)) continue;
        SampledChain& chain = *sequence->sampled_chain;
        const Expansion asked =
            sequence->expansion(drafter, {&chain.last_node_, 1}, chain.candidates_);
        if (first) on_behalf_of(*sequence, [&] { asked.session.catch_up(asked.tokens); });
        step.add(*sequence, asked);
      }
      step.run(drafters, first);
    }
    const double share_ms = (clock() - started) / count_of(sequences);
    for (Sequence* sequence : sequences) sequence->sampled_chain->draw_next(share_ms);
  }
}

// Adds one of the last node's children, or ends the chain if it has none.
void SampledChain::draw_next(double step_ms) {
  const int row = tree_.rows - 1;
  double& usual = step_ms_[std::min(row, 1)];
  usual += (usual > 0 ? 0.2 : 1) * (step_ms - usual);

  Proposal proposal;
  float total = 0;
  candidates_.for_each_child(last_node_, [&](int child) {
    const float weight = candidates_.best_raw(child);
    if (weight > 0) proposal.probabilities.push_back({candidates_[child].token, weight});
    total += weight;
  });
  if (proposal.probabilities.empty()) {
    wanted_rows_ = tree_.rows;
    return;
  }
  double chance = uniform(key_, row);
  for (auto& [token, probability] : proposal.probabilities) {
    probability /= total;
    if (chance >= 0) proposal.token = token;
    chance -= probability;
  }
  last_node_ = candidates_.find_child(last_node_, proposal.token);
  candidates_[last_node_].probability = static_cast<float>(accepted_ / tested_);
  add_row(tree_, proposal.token, row);
  proposals_.push_back(std::move(proposal));
}

void SampledChain::observe(int path_length) {
  if (tree_.rows == 1) return;
  accepted_ = kDecay * accepted_ + path_length - 1;
  tested_ = kDecay * tested_ + std::min(path_length, tree_.rows - 1);
}

}  // namespace kapitsa
