#pragma once

#include <array>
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
  // The slots of the positions before one row of a segment, and of its own.
  class Path {
   public:
    Path(const Segment& segment, int row);
    int length() const { return length_; }
    int slot(int position) const;

   private:
    const Segment* segment_;
    int length_;
    std::array<int, kMaxTreeRows> rows_ = {};  // by depth
  };

  struct Row {
    Path path;
    int input = 0;
  };

  void score_groups(const Indexing& indexing, const Segment& index);
  void choose_groups(const Indexing& indexing);
  Segment gather(const KvLayer& cache, const Segment& segment, const Indexing& indexing, int row);

  const Kernels& kernels_;
  ThreadPool& pool_;
  AttentionOps& attention_;
  std::vector<Row> rows_;  // of one segment; the next four have a part for each
  std::vector<float> queries_;
  std::vector<uint64_t> ranks_, sorted_;  // of each group, the best lowest
  std::vector<int> chosen_;
  int most_groups_ = 0;
  std::vector<std::byte*> blocks_;
  Buffer gathered_;
  size_t gathered_bytes_ = 0;
};

}  // namespace kapitsa::cpu
