#include "cache/kv_cache.h"

#include <cstring>
#include <utility>

namespace kapitsa {

void KvCache::reserve(int slots) {
  // Later blocks are never shared, and earlier ones never written.
  const int open = length_ / kBlockTokens;
  if (slots > length_ && open < count_of(blocks_) && blocks_[open].use_count() > 1) {
    Buffer copy = pool_->acquire();
    pool_->backend().finish();
    std::memcpy(copy.get(), blocks_[open].get(), pool_->block_bytes());
    addresses_[open] = copy.get();
    blocks_[open] = std::move(copy);
  }
  while (count_of(blocks_) * kBlockTokens < slots) blocks_.push_back(pool_->acquire());
  while (addresses_.size() < blocks_.size()) addresses_.push_back(blocks_[addresses_.size()].get());
}

Segment KvCache::chain(int count) {
  reserve(length_ + count);
  return {.blocks = addresses_, .history = length_, .count = count};
}

Segment KvCache::tree(const KfTree& tree, int first_row) {
  reserve(length_ + tree.rows);
  return {.blocks = addresses_,
          .history = length_,
          .tree = &tree,
          .first = first_row,
          .count = tree.rows - first_row};
}

void KvCache::commit_path(const KfPath& path) {
  pool_->backend().compact_kv(pool_->shape(), addresses_, plan_compaction(path, length_));
  length_ += path.length;
}

KvCache KvCache::fork(int length) const {
  KvCache copy(*pool_);
  const auto blocks = ceil_div(length, kBlockTokens);
  copy.blocks_.assign(blocks_.begin(), blocks_.begin() + blocks);
  copy.addresses_.assign(addresses_.begin(), addresses_.begin() + blocks);
  copy.length_ = length;
  return copy;
}

void KvCache::list(Holdings& holdings) const {
  for (const Buffer& block : blocks_) holdings.push_back({block.get(), pool_->block_bytes()});
}

std::vector<uint16_t> KvCache::contents() const {
  const KvShape shape = pool_->shape();
  const size_t per_slot = size_t{2} * shape.layers * shape.heads * shape.head_size;
  std::vector<uint16_t> halves(per_slot * length_);
  for (int slot = 0; slot < length_; ++slot) {
    pool_->backend().read_kv(shape, addresses_, slot, halves.data() + slot * per_slot);
  }
  pool_->backend().finish();
  return halves;
}

}  // namespace kapitsa
