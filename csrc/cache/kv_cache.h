#pragma once

#include <limits>
#include <vector>

#include "cache/archive.h"
#include "cache/kv_pool.h"
#include "cache/memory_region.h"

namespace kapitsa {

// The keys and values of one sequence. In each group, block b holds the slots from b * kBlockTokens
// on. A group with a window lets go of the blocks that no later row can see.
//
// A pass writes its rows into the slots after the history, where they count for nothing until they
// are committed. A rejected row is simply overwritten by the next pass.
class KvCache {
 public:
  explicit KvCache(KvPool& pool) : pool_(&pool), blocks_(pool.groups().size()) {}

  int length() const { return length_; }

  // Makes room for a pass. The segment is valid until the next of these calls.
  Segment chain(int count);
  Segment tree(const KfTree& tree, int first_row = 0);

  // For reading only: a row that sees what the last one did. Needs a length above shortest_fork().
  Segment last_position() const {
    return {.blocks = addresses_, .history = length_ - 1, .count = 1};
  }

  void commit_chain(int count) { length_ += count; }
  void commit_path(const KfPath& path);

  // The least length that still has its whole window here.
  int shortest_fork() const;
  bool slides() const;

  // A cache of the first `length` positions. It shares their blocks, and whichever of the two
  // writes to a shared block first takes a copy.
  KvCache fork(int length) const;
  void list(MemoryRegions& regions) const;

  // An empty cache loads what one with no pass under way has saved, up to `most` positions.
  void save(ArchiveWriter& archive) const;
  void load(ArchiveReader& archive, int most = std::numeric_limits<int>::max());

  // The history's keys and values, group by group and position by position, as far as
  // the next row would see them.
  std::vector<uint16_t> contents() const;

 private:
  void reserve(int slots);
  void list_addresses();
  std::span<std::byte* const> table(int group) const;

  KvPool* pool_;
  std::vector<std::vector<Buffer>> blocks_;  // by group
  std::vector<std::byte*> addresses_;        // as in Segment
  int length_ = 0;
};

}  // namespace kapitsa
