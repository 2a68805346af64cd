#pragma once

#include <vector>

#include "backend/cpu/attention_ops.h"
#include "backend/cpu/kv_ops.h"

namespace kapitsa::cpu {

// Backend::attend_sparsely. A row beyond the budget has the positions that it chose copied into
// blocks of their own, in order, and attends to those like any row to its history. So its cost is
// that of the budget, plus the scan of the groups' keys.
class SparseOps {
 public:
  SparseOps(const Kernels& kernels, ThreadPool& pool, AttentionOps& attention)
      : kernels_(kernels), pool_(pool), attention_(attention) {}

  void store_index(const Indexing& indexing) const;
  void attend(const KvLayer& cache, const Indexing& indexing, Rows queries, const Rotary& rotary,
              Rows out);

 private:
  class Path;

  void choose_groups(const Indexing& indexing, const Path& path, int input);
  Segment gather(const KvLayer& cache, int group_size, const Path& path);

  const Kernels& kernels_;
  ThreadPool& pool_;
  AttentionOps& attention_;
  std::vector<float> queries_, scores_;
  std::vector<int> chosen_;
  std::vector<std::byte*> blocks_;
  Buffer gathered_;
  size_t gathered_bytes_ = 0;
};

}  // namespace kapitsa::cpu
