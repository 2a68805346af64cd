#pragma once

#include <memory>
#include <vector>

#include "base/clock.h"
#include "engine/round.h"
#include "engine/scheduler.h"

namespace kapitsa {

// Holds all that changes while a model generates. Sequences may join and leave between any two
// steps. One caller at a time.
class Engine {
 public:
  using Id = Scheduler::Id;

  // `context` is the most tokens that a prompt and its reply may have together.
  Engine(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
         std::vector<std::shared_ptr<Drafter>> drafters, int context, Clock clock = steady_ms);

  Id add(Request request);

  // One pass: a round for every sequence that is decoding, and the next chunk of one prompt. If it
  // throws, failed() names the sequences that cannot go on. The others are unharmed.
  void step();
  std::vector<Id> failed() const;

  // The sequences that have tokens to be taken.
  std::vector<Id> ready() const;
  Output take(Id id);

  // Ends a sequence, finished or not, and keeps what it has computed in the prefix cache. Every
  // sequence needs this once.
  void cancel(Id id) { scheduler_.remove(id); }

  bool busy() const;

  int context() const { return context_; }
  Scheduler& scheduler() { return scheduler_; }
  KfBudget& budget() { return budget_; }
  // Beyond those that the prefix cache holds.
  int kv_blocks_in_use() const {
    return pool_.blocks_in_use() - scheduler_.prefix_cache().kv_blocks();
  }

 private:
  void run_rounds(const Schedule& schedule);

  Clock clock_;
  int context_;
  KvPool pool_;
  Decoder decoder_;
  std::vector<std::shared_ptr<Drafter>> drafters_;
  KfBudget budget_;
  Round round_;
  Scheduler scheduler_;  // last, because its sequences use the pool and the drafters
};

}  // namespace kapitsa
