#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// The Backend operations on the KV cache. Threads divide them by head and by query.
class KvOps {
 public:
  KvOps(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

  static size_t block_bytes(KvShape shape);
  Buffer allocate_block(KvShape shape);
  static void read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out);

  void store(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary);
  void attend(const KvLayer& cache, Rows queries, const Rotary& rotary, Rows out);
  void compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan);

 private:
  // Consecutive queries of one segment and KV head, counted row by row and within a row head by
  // head.
  struct QueryRun {
    const Segment* segment;
    int input_row;  // where the segment starts in the pass
    int kv_head;
    int first;
    int count;
  };

  void plan_runs(const KvLayer& cache, int group);

  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<QueryRun> runs_;
  ThreadScratch scratch_;
};

}  // namespace kapitsa::cpu
