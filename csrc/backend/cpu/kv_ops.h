#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/thread_scratch.h"

namespace kapitsa::cpu {

// The Backend operations that write, move and read keys and values.
class KvOps {
 public:
  KvOps(const Kernels& kernels, ThreadPool& pool)
      : kernels_(kernels), pool_(pool), scratch_(pool.threads()) {}

  static size_t block_bytes(KvShape shape);
  Buffer allocate_block(KvShape shape);
  static void read(KvShape shape, std::span<std::byte* const> blocks, int slot, uint16_t* out);
  // Into the slots from `first` on. `slots` ascends.
  static void copy_slots(KvType type, const KvHead& from, std::span<const int> slots,
                         const KvHead& to, int first);

  void store(const KvLayer& cache, Rows keys, Rows values, const Rotary& rotary);
  void compact(KvShape shape, std::span<std::byte* const> blocks, const CompactionPlan& plan);

 private:
  const Kernels& kernels_;
  ThreadPool& pool_;
  ThreadScratch scratch_;
};

}  // namespace kapitsa::cpu
