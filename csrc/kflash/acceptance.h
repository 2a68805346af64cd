#pragma once

#include <array>
#include <span>

#include "base/bytes.h"
#include "kflash/blend.h"
#include "kflash/calibration.h"
#include "kflash/candidates.h"

namespace kapitsa {

// The half of the budget that learns how often guesses are right: a calibration for each drafter,
// and a blend for the nodes that several were asked about.
class Acceptance {
 public:
  // Sets the calibrated probability of each child of `parent`.
  void weigh(Candidates& candidates, int parent) const;

  const Calibration& of(int drafter) const { return calibrations_[drafter]; }

  // `choices` are the target's, after each row of the accepted path. Only the children of those
  // rows were put to the test, but all of them were, whether or not they made it into the tree.
  // Returns the drafters whose past has stopped saying much; see Calibration::watch.
  DrafterSet learn(const Candidates& candidates, std::span<const Token> choices);

  // The two parts lie apart in a saved budget.
  void save_calibrations(ByteWriter& out) const;
  void load_calibrations(ByteReader& in);
  void save_blend(ByteWriter& out) const { blend_.save(out); }
  void load_blend(ByteReader& in) { blend_.load(in); }

 private:
  template <typename Visit>
  void for_each_opinion(const Candidates& candidates, int parent, Visit visit) const;
  DrafterSet learn_children(const Candidates& candidates, int parent, Token choice);

  std::array<Calibration, kMaxDrafters> calibrations_;
  Blend blend_;
};

}  // namespace kapitsa
