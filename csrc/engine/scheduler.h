#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/chunk_sizer.h"
#include "engine/disk_cache.h"
#include "engine/prefix_cache.h"
#include "engine/round.h"

namespace kapitsa {

// The most sequences that run at once. The others wait. Python reads it as _core.MOST_RUNNING.
inline constexpr int kMostRunning = 32;

// What the next pass holds. It is valid until the scheduler's next call.
struct Schedule {
  std::span<Sequence* const> decoding;
  PrefillChunk chunk;
};

// What a sequence of so many tokens counts against the memory limit.
int64_t running_bytes(const Model& model, Backend& backend,
                      std::span<const std::shared_ptr<Drafter>> drafters, int tokens);

// Owns the sequences and their memory, and decides who is in each pass.
class Scheduler {
 public:
  using Id = int64_t;

  Scheduler(Decoder& decoder, KvPool& pool, std::span<const std::shared_ptr<Drafter>> drafters);

  // For the running sequences' keys, values and recurrent state. The prefix cache gets only what
  // they leave of it. A prompt waits until it fits. When replies outgrow it, the youngest is
  // preempted: it gives up its memory, and is prefilled again later. One sequence always runs.
  void set_memory_limit(int64_t bytes) { memory_limit_ = bytes; }
  int64_t memory_limit() const { return memory_limit_; }

  // The prefix cache is off until it is given memory.
  void set_cache_capacity(size_t bytes);
  void set_cache_entries(size_t most) { prefixes_.set_most_entries(most); }
  const PrefixCache& prefix_cache() const { return prefixes_; }
  void use_disk(DiskCache::Settings settings) { disk_.emplace(std::move(settings), prefixes_); }

  Id add(Request request, int context, double now_ms);
  void remove(Id id);
  std::map<Id, Sequence>& sequences() { return sequences_; }  // oldest first
  const std::map<Id, Sequence>& sequences() const { return sequences_; }

  // These two come before and after each pass. The second is due even if the pass threw.
  Schedule schedule();
  void update(const Schedule& done, double pass_ms);

 private:
  struct Usage {
    int sequences = 0;
    int64_t bytes = 0;
  };

  SequenceCache empty_cache() { return {pool_, decoder_.model().recurrent_bytes}; }
  ChunkSizer& chunk_sizer() { return decoding_.empty() ? sizer_alone_ : sizer_in_batch_; }
  // A KV block that several sequences share counts once for each of them.
  int64_t bytes_of(const Sequence& sequence) const;
  Usage usage() const;
  void preempt_over_limit();
  void preempt_outgrown();
  void preempt(Sequence& sequence);
  void fit_prefix_cache();
  std::vector<Sequence*> admissible_prompts();
  Sequence* next_prompt(std::span<Sequence* const> prompts, int rows);
  bool gains_by_waiting(const Sequence& sequence, int known, const Sequence& oldest) const;
  void share_running_prefix(const Sequence& sequence);
  void start_prefill(Sequence& sequence);
  std::vector<int> starts_shared_with_queue(const Sequence& sequence) const;
  void restore_prefix(Sequence& sequence, const PrefixCache::Match& match);
  void cache_prefix(Sequence& sequence);
  template <typename Store>
  void keep_in(Store& store, Sequence& sequence, int shortest);
  void release(Sequence& sequence, Sequence::State next);

  Decoder& decoder_;
  KvPool& pool_;
  std::span<const std::shared_ptr<Drafter>> drafters_;
  int64_t memory_limit_ = std::numeric_limits<int64_t>::max();
  size_t cache_capacity_ = 0;
  ChunkSizer sizer_alone_;
  ChunkSizer sizer_in_batch_{200, 16};  // shorter, since others wait for their next tokens
  PrefixCache prefixes_;
  std::optional<DiskCache> disk_;
  std::map<Id, Sequence> sequences_;
  std::vector<Sequence*> decoding_;
  Id next_id_ = 0;
  // Whether a snapshot is due where the scheduled chunk ends.
  bool at_checkpoint_ = false;
  // Whether a short prompt went ahead of the oldest one in the last pass.
  bool overtaken_ = false;
};

}  // namespace kapitsa
