#include "cache/kv_pool.h"

#include <algorithm>
#include <utility>

namespace kapitsa {
namespace {

constexpr size_t kIdleBytes = size_t{64} << 20;
constexpr size_t kMostIdleBlocks = 16;

}  // namespace

KvPool::KvPool(std::shared_ptr<Backend> backend, KvShape shape)
    : backend_(std::move(backend)),
      shape_(shape),
      block_bytes_(backend_->kv_block_bytes(shape)),
      most_idle_(std::clamp<size_t>(kIdleBytes / (block_bytes_ + 1), 1, kMostIdleBlocks)) {
  idle_.reserve(most_idle_);  // so that returning a block cannot throw
}

Buffer KvPool::acquire() {
  if (idle_.empty()) idle_.push_back(backend_->allocate(block_bytes_));
  const Buffer memory = std::move(idle_.back());
  idle_.pop_back();
  ++in_use_;
  return {memory.get(), [this, memory](std::byte*) {
            --in_use_;
            if (idle_.size() < most_idle_) idle_.push_back(memory);
          }};
}

}  // namespace kapitsa
