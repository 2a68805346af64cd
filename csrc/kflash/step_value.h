#pragma once

#include <array>
#include <optional>

#include "base/bytes.h"

namespace kapitsa {

// Time is priced in the tokens that it would otherwise yield. A price below this, for one sequence,
// counts as free.
inline constexpr double kNegligibleTokens = 0.01;

// The most tokens of a text that a draft model reads. Each of its steps attends to all of them, and
// what lies further back adds little that the context drafter does not find.
inline constexpr int kLongestDraftWindow = 1024;

// One request to a drafter for the children of some nodes, in the trees of one or more sequences.
struct DraftStep {
  int drafter = 0;
  bool first = true;  // this drafter's first of the round
  // The chance that the target reaches one of the nodes and finds no guess, averaged over the
  // batch.
  double need = 1;
  int batch = 1;  // the rows that the pass has without guesses, which is usually its sequences
};

// What a drafter has missed of one sequence, and must read before its next step.
struct Backlog {
  int length = 0;   // of the sequence when it was last asked; 0 if it never was
  double loss = 0;  // the tokens that its guesses might have gained in the rounds since then
};

// Learns what one drafter's steps cost and what they add to a pass, in batches of about one size,
// so that drafting stops when it no longer pays.
//
// Most steps gain little and a few gain much, so a mean of a few steps is usually too low, and a
// step that is declined for that reason never corrects it. Hence steps of every need share one
// estimate, and a step is tried for as long as a little more luck would have made it pay.
class StepValue {
 public:
  // Whether the step is known to pay, and whether it either is or should be tried. `rate` is in
  // tokens per millisecond.
  bool pays(const DraftStep& step, double rate) const;
  bool worth_taking(const DraftStep& step, double rate);

  // `gain` is how far the step raised the best pass's score, in tokens.
  void record(const DraftStep& step, double gain, double ms, double rate);

  // The time to catch up with so many tokens.
  double reading_ms(int tokens) const;
  void record_reading(int tokens, double ms);

  // The recent gain of this drafter's first steps less the price of their time, in tokens, divided
  // by the summed need of the sequences that took part. It may be negative, and is unknown before
  // the first step.
  std::optional<double> profit() const;

  // Called in a round in which the drafter is too far behind to be asked. Each call saves up a
  // hundredth of a token for each sequence. Once the savings cover `price`, the cost of catching
  // up, it forgets the old gains and returns true, so that the drafter gets another try.
  bool saved_for_probe(int batch, double price);

  void forget_gains();
  double usual_ms(bool first) const { return ms_[first ? 1 : 0]; }

  void save(ByteWriter& out) const;
  void load(ByteReader& in);

 private:
  // Decaying sums. On real text a step's gain is about in proportion to the square of its need.
  struct Gains {
    double tokens = 0;
    double squared_need = 0;
  };

  bool pays_with(double luck, const DraftStep& step, double rate) const;
  void decay(const DraftStep& step, double factor);

  // Both are indexed by DraftStep::first.
  std::array<Gains, 2> gains_ = {};
  std::array<double, 2> ms_ = {};
  double token_ms_ = 0;
  double recent_profit_ = 0;  // these two are decaying sums over first steps
  double recent_need_ = 0;
  double savings_ = 0;
};

}  // namespace kapitsa
