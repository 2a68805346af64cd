#include "cache/kv_pool.h"

#include <utility>

namespace kapitsa {
namespace {

constexpr size_t kIdleBlocks = 16;

}  // namespace

KvPool::KvPool(std::shared_ptr<Backend> backend, KvShape shape)
    : backend_(std::move(backend)), shape_(shape) {
  idle_.reserve(kIdleBlocks);  // so that returning a block cannot throw
}

Buffer KvPool::acquire() {
  if (idle_.empty()) idle_.push_back(backend_->allocate(backend_->kv_block_bytes(shape_)));
  const Buffer memory = std::move(idle_.back());
  idle_.pop_back();
  ++in_use_;
  return {memory.get(), [this, memory](std::byte*) {
            --in_use_;
            if (idle_.size() < kIdleBlocks) idle_.push_back(memory);
          }};
}

}  // namespace kapitsa
