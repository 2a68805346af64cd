#include "kflash/acceptance.h"

#include <algorithm>
#include <bit>

namespace kapitsa {

template <typename Visit>
void Acceptance::for_each_opinion(const Candidates& candidates, int parent, Visit visit) const {
  const auto opinions_of = [&](int child) {
    const Candidate& node = candidates[child];
    Opinions opinions = {.asked = candidates[parent].asked, .offered = node.offered};
    for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
      if (!contains(node.offered, drafter)) continue;
      opinions.rate[drafter] = calibrations_[drafter](node.claim[drafter], node.depth);
    }
    return opinions;
  };
  float first = 0;
  float second = 0;
  candidates.for_each_uncertain_child(parent, [&](int child) {
    const float rate = std::ranges::max(opinions_of(child).rate);
    second = std::max(second, std::min(first, rate));
    first = std::max(first, rate);
  });
  candidates.for_each_uncertain_child(parent, [&](int child) {
    Opinions opinions = opinions_of(child);
    opinions.rival = std::ranges::max(opinions.rate) == first ? second : first;
    visit(child, opinions);
  });
}

void Acceptance::weigh(Candidates& candidates, int parent) const {
  float total = 0;
  for_each_opinion(candidates, parent, [&](int child, const Opinions& opinions) {
    const bool alone = std::has_single_bit(opinions.asked);
    candidates[child].probability = alone ? std::ranges::max(opinions.rate) : blend_(opinions);
    total += candidates[child].probability;
  });
  if (total > 1) {  // at most one of them can be right
    candidates.for_each_uncertain_child(parent,
                                        [&](int child) { candidates[child].probability /= total; });
  }
}

DrafterSet Acceptance::learn_children(const Candidates& candidates, int parent, Token choice) {
  const DrafterSet asked = candidates[parent].asked;
  if (!std::has_single_bit(asked)) {
    for_each_opinion(candidates, parent, [&](int child, const Opinions& opinions) {
      blend_.record(opinions, candidates[child].token == choice);
    });
  }
  DrafterSet changed = 0;
  for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
    if (!contains(asked, drafter)) continue;
    Calibration& calibration = calibrations_[drafter];
    candidates.for_each_uncertain_child(parent, [&](int child) {
      const Candidate& node = candidates[child];
      if (!contains(node.offered, drafter)) return;
      calibration.record(node.claim[drafter], node.depth, node.token == choice);
    });
    const int favourite = candidates.favourite(parent, drafter);
    if (favourite < 0) continue;
    const Candidate& node = candidates[favourite];
    if (calibration.watch(node.claim[drafter], node.depth, node.token == choice)) {
      changed |= 1U << drafter;
    }
  }
  return changed;
}

DrafterSet Acceptance::learn(const Candidates& candidates, std::span<const Token> choices) {
  DrafterSet changed = 0;
  candidates.for_each_tested(choices, [&](int node, Token choice) {
    changed |= learn_children(candidates, node, choice);
  });
  for (int drafter = 0; drafter < kMaxDrafters; ++drafter) {
    if (contains(candidates[0].asked, drafter)) calibrations_[drafter].refit();
  }
  return changed;
}

void Acceptance::save_calibrations(ByteWriter& out) const {
  for (const Calibration& calibration : calibrations_) calibration.save(out);
}

void Acceptance::load_calibrations(ByteReader& in) {
  for (Calibration& calibration : calibrations_) calibration.load(in);
}

}  // namespace kapitsa
