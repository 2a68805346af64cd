#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "draft/draft_tree.h"
#include "model/decoder.h"

namespace kapitsa {

// On a deferred backend, a drafter's first step of a round goes on down its likeliest chain. Each
// pass takes its token from the one before without the host, so the chain costs one wait. The
// planner may then ask for other nodes as usual, at a wait for each step. Only a sequence
// that drafts alone runs ahead, since several share each wait anyway.
class RunAhead {
 public:
  explicit RunAhead(Backend& backend) : backend_(backend), tokens_(backend) {}

  // `logits` are those of the anchor's row, unfinished. start(row, token, unfinished) issues the
  // pass of one new row.
  template <typename Start>
  void issue(DraftTree& rows, int row, Logits logits, const Expansion& expansion, Start start) {
    steps_.clear();
    unoffered_ = true;
    position_ = expansion.child_position(0);
    if (!backend_.deferred()) return;
    Token* tokens = tokens_.items<Token>(kMaxTreeRows);
    // The anchor has had its pass, and a chain's last row needs none.
    const int steps = expansion.chain_rows ? *expansion.chain_rows - 2 : static_cast<int>(length_);
    for (int step = 0; step < steps && rows.rows() < kMaxTreeRows; ++step) {
      const auto draw = expansion.steering.likely_draw(position_ + step);
      if (!draw) return;
      backend_.guess(logits.top.data(), *draw, tokens + step);
      row = rows.add_unknown(row);
      logits = start(row, std::span<const Token>(tokens + step, 1), step + 1);
      steps_.push_back({row, tokens + step, logits.top.data()});
    }
  }

  // After the wait, and after the anchor's children have been offered. It does nothing in a step
  // that issued no chain.
  void offer(DraftTree& rows, const Expansion& expansion, int vocabulary) {
    if (!std::exchange(unoffered_, false)) return;
    int node = 0;
    for (const Step& step : steps_) {
      if (node >= 0) node = expansion.candidates.find_child(node, *step.token);
      rows.settle(step.row, std::max(*step.token, 0), node);
      if (node < 0) continue;
      // The planner did not ask for this node, so it must hear of it as a revision.
      expansion.candidates.mark_asked(node, expansion.drafter);
      expansion.candidates.withdraw(node, expansion.drafter);
      expansion.offer(node, scores_of(*step.top), vocabulary);
    }
  }

  // Lengthens the chain when the reply has followed all of it, and shortens it otherwise. It
  // settles at the length that the reply follows to its end in one round of three.
  void learn(std::span<const Token> tokens) {
    if (position_ == 0) return;
    const auto emitted = tokens.subspan(std::exchange(position_, 0));
    const bool reached = emitted.size() > steps_.size() &&
                         std::ranges::equal(emitted.first(steps_.size()), steps_, {}, {},
                                            [](const Step& step) { return *step.token; });
    const double change = steps_.empty() ? 0.1 : reached ? 0.6 : -0.3;
    length_ = std::clamp<double>(length_ + change, 0, kMostSteps);
  }

 private:
  static constexpr int kMostSteps = 7;

  struct Step {
    int row;
    const Token* token;
    const TopChoices* top;  // the decoder's, so only until its next pass
  };

  Backend& backend_;
  Scratch tokens_;
  std::vector<Step> steps_;
  bool unoffered_ = false;
  double length_ = 2.5;
  int position_ = 0;  // of the chain's first token, or 0 if this round has no chain
};

}  // namespace kapitsa
