#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// The Backend operations that write, move and read keys and values.
class KvOps {
 public:
  // Consecutive rows of one segment, for one KV head.
  struct RowRun {
    const Segment* segment;
    int head;
    int first;  // in its tree or chain
    int count;
    int input;  // where they start in the pass
  };

  KvOps(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

  static size_t block_bytes(KvShape shape);
  Buffer allocate_block(KvShape shape);
  static void read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out);
  // Into the slots from `first` on. `slots` ascends.
  static void copy_slots(KvType type, const KvHead& from, std::span<const int> slots,
                         const KvHead& to, int first);

  void store(const KvLayer& cache, const AttentionInputs& in);
  // One task of that. The scratch has room for three padded heads.
  void store(const KvLayer& cache, const AttentionInputs& in, const RowRun& run,
             float* scratch) const;
  void compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan);

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  std::vector<RowRun> runs_;
  ThreadScratch scratch_;
};

}  // namespace kapitsa::cpu
