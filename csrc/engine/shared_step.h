#pragma once

#include <memory>
#include <span>
#include <vector>

#include "engine/sequence.h"

namespace kapitsa {

// One step of one drafter, for all the sequences that ask it for children.
class SharedStep {
 public:
  void add(Sequence& sequence, const Expansion& expansion) {
    sequences_.push_back(&sequence);
    expansions_.push_back(expansion);
  }

  // `first` is as in Drafter::run_step. An error in the shared work fails all of the sequences, and
  // one in a session only its own.
  void run(std::span<const std::shared_ptr<Drafter>> drafters, bool first) const {
    if (expansions_.empty()) return;
    const int drafter = expansions_[0].drafter;
    if (drafter < count_of(drafters)) {  // a prediction is a session with no drafter behind it
      on_behalf_of(sequences_, [&] { drafters[drafter]->run_step(expansions_, first); });
    }
    for (size_t at = 0; at < expansions_.size(); ++at) {
      on_behalf_of(*sequences_[at], [&] { expansions_[at].session.expand(expansions_[at]); });
    }
  }

 private:
  std::vector<Sequence*> sequences_;
  std::vector<Expansion> expansions_;
};

}  // namespace kapitsa
