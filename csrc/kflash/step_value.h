#pragma once

#include <array>

#include "base/bytes.h"

namespace kapitsa {

// One request to a drafter for the children of some nodes.
struct DraftStep {
  int drafter = 0;
  bool first = true;  // this drafter's first of the round
  double need = 1;    // the chance that the target reaches one of the nodes and finds no guess
};

// What a drafter has missed of one sequence, and must read before its next step.
struct Backlog {
  int length = 0;   // of the sequence when it was last asked; 0 if it never was
  double need = 0;  // summed over the rounds since then
};

// Learns what one drafter's steps cost and what they add, so that drafting stops when it no longer
// pays. A kind of step that does not pay is still tried now and then.
class StepValue {
 public:
  // Whether the step is known to pay, and whether it either is or should be tried. `rate` is in
  // tokens per millisecond.
  bool pays(const DraftStep& step, double rate) const;
  bool worth_taking(const DraftStep& step, double rate);

  // `gain` is how far the step raised the best tree's score, in tokens.
  void record(const DraftStep& step, double gain, double ms);

  // The time to catch up with so many tokens.
  double reading_ms(int tokens) const;
  void record_reading(int tokens, double ms);

  void forget_gains();
  double usual_ms(bool first) const { return ms_[first ? 1 : 0]; }

  void save(ByteWriter& out) const;
  void load(ByteReader& in);

 private:
  static constexpr int kNeeds = 8;
  struct Gain {
    float tokens = 0;
    float samples = 0;
    int declined = 0;
  };

  static int need_of(const DraftStep& step);
  Gain& gain_of(const DraftStep& step) { return gains_[step.first ? 1 : 0][need_of(step)]; }

  // Both are indexed by DraftStep::first.
  std::array<std::array<Gain, kNeeds>, 2> gains_ = {};
  std::array<double, 2> ms_ = {};
  double token_ms_ = 0;
};

}  // namespace kapitsa
