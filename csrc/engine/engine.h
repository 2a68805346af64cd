#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "engine/pacer.h"
#include "engine/planner.h"
#include "engine/sequence.h"
#include "model/decoder.h"

namespace kapitsa {

// Holds all that changes while a model generates. One caller at a time.
class Engine {
 public:
  using Id = int64_t;

  // `context` is the most tokens that a prompt and its reply may have together.
  Engine(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
         std::vector<std::shared_ptr<Drafter>> drafters, int context, Clock clock = steady_ms);

  Id add(Request request);

  // For each unfinished sequence, one round or the next piece of its prompt. If a drafter throws,
  // every sequence stays whole, and may go on or be cancelled.
  void step();

  // The sequence that step() last worked on, and so the one to blame if it threw.
  Id last_stepped() const { return last_stepped_; }

  Output take(Id id);

  // Ends a sequence, finished or not, and frees its memory. Every sequence needs this once.
  void cancel(Id id) { sequences_.erase(id); }

  bool busy() const;

  KfBudget& budget() { return budget_; }
  int kv_blocks_in_use() const { return pool_.blocks_in_use(); }

 private:
  void read_prompt(Sequence& sequence);
  void run_round(Sequence& sequence);
  KfTree draft(const Sequence& sequence);

  Clock clock_;
  int context_;
  KvPool pool_;
  Decoder decoder_;
  std::vector<std::shared_ptr<Drafter>> drafters_;
  KfBudget budget_;
  Planner planner_;
  Pacer pacer_;
  std::map<Id, Sequence> sequences_;  // last, because they use the pool and the drafters
  Id next_id_ = 0;
  Id last_stepped_ = -1;
};

}  // namespace kapitsa
