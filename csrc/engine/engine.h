#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <vector>

#include "base/clock.h"
#include "engine/pacer.h"
#include "engine/prefix_cache.h"
#include "engine/round.h"

namespace kapitsa {

// Holds all that changes while a model generates, and decides who is in each round. Sequences may
// join and leave between any two steps. One caller at a time.
class Engine {
 public:
  using Id = int64_t;

  // `context` is the most tokens that a prompt and its reply may have together.
  Engine(std::shared_ptr<const Model> model, const std::shared_ptr<Backend>& backend,
         std::vector<std::shared_ptr<Drafter>> drafters, int context, Clock clock = steady_ms);

  // The prefix cache is off until it is given memory.
  void set_cache_capacity(size_t bytes);
  size_t cache_bytes() const { return prefixes_.bytes(); }

  // The memory for the running sequences' keys, values and recurrent state. The prefix cache gets
  // only what they leave of it. A prompt waits until it fits. When replies outgrow it, the youngest
  // gives up its own, and later reads its tokens again. One sequence always runs.
  void set_room(int64_t bytes) { room_ = bytes; }

  Id add(Request request);

  // One pass: a round for every sequence that is replying, and the next piece of one prompt. If it
  // throws, failed() names the sequences that cannot go on. The others are unharmed.
  void step();
  std::vector<Id> failed() const;

  // The sequences that have tokens to be taken.
  std::vector<Id> ready() const;
  Output take(Id id);

  // Ends a sequence, finished or not, and keeps what it has read in the prefix cache. Every
  // sequence needs this once.
  void cancel(Id id);

  bool busy() const;

  KfBudget& budget() { return budget_; }
  // Beyond those that the prefix cache holds.
  int kv_blocks_in_use() const { return pool_.blocks_in_use() - prefixes_.kv_blocks(); }

 private:
  struct Usage {
    int sequences = 0;
    int64_t bytes = 0;
  };

  int64_t bytes_of(const Sequence& sequence) const;
  Usage usage() const;
  void make_room();
  void fit_cache();
  void open_sessions(Sequence& sequence);
  void find_readers();
  Sequence* next_reader(int rows);
  void start(Sequence& sequence);
  void run_rounds(PromptPiece piece);
  void park(Sequence& sequence);
  void retire(Sequence& sequence);

  Clock clock_;
  int context_;
  int64_t room_ = std::numeric_limits<int64_t>::max();
  size_t cache_capacity_ = 0;
  KvPool pool_;
  Decoder decoder_;
  std::vector<std::shared_ptr<Drafter>> drafters_;
  KfBudget budget_;
  Round round_;
  Pacer pacer_;
  Pacer shared_pacer_{200, 16};  // for when others are waiting for their next tokens
  PrefixCache prefixes_;         // these two last, because they use the pool and the drafters
  std::map<Id, Sequence> sequences_;
  std::vector<Sequence*> replying_;
  std::vector<Sequence*> readers_;  // prompts that have started or have room to, oldest first
  Id next_id_ = 0;
  bool overtaken_ = false;  // the oldest prompt, in the last step
};

}  // namespace kapitsa
