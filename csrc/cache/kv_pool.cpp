#include "cache/kv_pool.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kapitsa {
namespace {

constexpr size_t kIdleBytes = size_t{64} << 20;
constexpr size_t kMostIdleBlocks = 16;

}  // namespace

KvPool::KvPool(std::shared_ptr<Backend> backend, std::vector<KvGroup> groups)
    : backend_(std::move(backend)),
      groups_(std::move(groups)),
      most_idle_(std::clamp<size_t>(kIdleBytes / (kv_bytes(*backend_, groups_, kBlockTokens) + 1),
                                    1, kMostIdleBlocks)),
      idle_(groups_.size()) {
  for (auto& idle : idle_) idle.reserve(most_idle_);  // so that returning a block cannot throw
}

Buffer KvPool::acquire(int group) {
  std::vector<Buffer>& idle = idle_[group];
  if (idle.empty()) {
    idle.push_back(backend_->allocate_kv_block(groups_[group].shape));
  } else {
    backend_->finish();  // its last user may still be at work
    std::memset(idle.back().get(), 0, block_bytes(group));
  }
  const Buffer memory = std::move(idle.back());
  idle.pop_back();
  ++in_use_;
  return {memory.get(), [this, &idle, memory](std::byte*) {
            --in_use_;
            if (idle.size() < most_idle_) idle.push_back(memory);
          }};
}

}  // namespace kapitsa
