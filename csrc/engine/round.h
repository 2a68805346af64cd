#pragma once

#include <deque>
#include <memory>
#include <span>
#include <vector>

#include "base/clock.h"
#include "engine/planner.h"
#include "engine/sequence.h"
#include "model/decoder.h"

namespace kapitsa {

// The next rows of a prompt.
struct PrefillChunk {
  Sequence* sequence = nullptr;
  int rows = 0;
  // Whether further prompts are waiting. Their rows are then worth more than any guess.
  bool others_wait = false;
  int batch = 1;  // the sequences that will be decoding once the prompts that fit are read
};

// One pass of the target, shared by a chunk of one prompt and a tree for each sequence that is
// decoding: draft, verify, accept, commit, learn. Plain decoding is the same with trees of one row.
class Round {
 public:
  Round(Decoder& decoder, KfBudget& budget, std::span<const std::shared_ptr<Drafter>> drafters,
        const Clock& clock);
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;

  // If it throws, the sequences at fault are marked as failed, and the others can go on.
  void run(std::span<Sequence* const> decoding, PrefillChunk chunk);

 private:
  // One sequence's part of the pass.
  struct Slot {
    Sequence* sequence = nullptr;
    GrowingTree* grown = nullptr;  // none if it decodes plainly or has a sampled chain
    KfTree tree = {};
    int history = 0;
    int first_row = 0;  // in the pass
    double expected = 1;
    Logits logits = {};
    const KfPath* walked = nullptr;  // the path, if it was sampled ahead of accept()
    KfPath path = {};

    bool flexible() const { return sequence->sized_by_budget(); }
    void take(int rows);                   // sets `tree` to the grown tree's best rows
    const Candidates* candidates() const;  // null if it does not draft
    std::span<const Token> choices() const { return sequence->tokens().last(path.length); }
  };

  void draft();
  void show_chunk_to_drafters() const;
  void draft_chains(const Batch& prompt);
  void grow_trees(bool pinned, const Batch& others);
  Batch settled(Batch prompt) const;
  void allocate_rows(const Batch& others, double spent_ms);
  void verify();
  std::span<const Capture> plan_captures(int rows);
  void prepare_walk(Slot& slot, KfPath* out);
  void walk_on_host();
  void accept_prefill();
  void accept(Slot& slot);
  void pass_features(const Sequence& sequence, int history);
  void report(const Slot& slot) const;
  void learn(const Slot& slot);
  void learn_cost();

  Decoder& decoder_;
  KfBudget& budget_;
  std::span<const std::shared_ptr<Drafter>> drafters_;
  const Clock& clock_;
  Clock work_clock_;  // stands still while the device serves other programs
  Planner planner_;
  std::deque<GrowingTree> grown_;  // one for each slot

  PrefillChunk chunk_;
  Slot prompt_end_;  // the prompt's last row, as a tree of one
  std::vector<Slot> slots_;
  double draft_ms_ = 0;
  double verify_ms_ = 0;

  std::vector<GrowingTree*> growing_;
  std::vector<DraftedTree> trees_;
  std::vector<Segment> segments_;
  std::vector<Token> tokens_;
  std::vector<Capture> captures_;
  std::vector<Scratch> capture_memory_;  // these two for each drafter
  std::vector<Rows> captured_;
  std::vector<int> rows_;
  Scratch paths_;
};

}  // namespace kapitsa
