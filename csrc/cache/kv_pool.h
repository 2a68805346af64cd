#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"

namespace kapitsa {

// Hands out reference-counted KV blocks for one model, and keeps a few that are no longer in use,
// so that the next sequence need not fault them in again. It must outlive its blocks.
class KvPool {
 public:
  KvPool(std::shared_ptr<Backend> backend, KvShape shape);
  KvPool(const KvPool&) = delete;
  KvPool& operator=(const KvPool&) = delete;

  // The block may hold an earlier user's data. Attention never uses a slot before it is stored.
  Buffer acquire();

  Backend& backend() const { return *backend_; }
  KvShape shape() const { return shape_; }
  size_t block_bytes() const { return block_bytes_; }
  int blocks_in_use() const { return in_use_; }

 private:
  std::shared_ptr<Backend> backend_;
  KvShape shape_;
  size_t block_bytes_;
  size_t most_idle_;
  std::vector<Buffer> idle_;
  int in_use_ = 0;
};

}  // namespace kapitsa
