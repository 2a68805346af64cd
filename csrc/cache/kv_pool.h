#pragma once

#include <memory>
#include <vector>

#include "cache/kv_group.h"

namespace kapitsa {

// Hands out reference-counted KV blocks for one model, and keeps a few that are no longer in use,
// so that the next sequence need not fault them in again. It must outlive its blocks.
class KvPool {
 public:
  KvPool(std::shared_ptr<Backend> backend, std::vector<KvGroup> groups);
  KvPool(const KvPool&) = delete;
  KvPool& operator=(const KvPool&) = delete;

  // The block is zeroed, or its unused slots would take another request's keys to the disk.
  Buffer acquire(int group);

  Backend& backend() const { return *backend_; }
  std::span<const KvGroup> groups() const { return groups_; }
  size_t block_bytes(int group) const { return backend_->kv_block_bytes(groups_[group].shape); }
  int blocks_in_use() const { return in_use_; }

 private:
  std::shared_ptr<Backend> backend_;
  std::vector<KvGroup> groups_;
  size_t most_idle_;                       // in each group
  std::vector<std::vector<Buffer>> idle_;  // by group
  int in_use_ = 0;
};

}  // namespace kapitsa
