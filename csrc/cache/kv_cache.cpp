#include "cache/kv_cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kapitsa {

void KvCache::reserve(int slots) {
  for (int group = 0; group < count_of(blocks_); ++group) {
    std::vector<Buffer>& blocks = blocks_[group];
    int unseen = first_visible(length_, pool_->groups()[group].window) / kBlockTokens;
    while (unseen > 0 && blocks[unseen - 1]) blocks[--unseen].reset();

    // Later blocks are never shared, and earlier ones never written.
    const int open = length_ / kBlockTokens;
    if (slots > length_ && open < count_of(blocks) && blocks[open].use_count() > 1) {
      Buffer copy = pool_->acquire(group);
      pool_->backend().finish();
      std::memcpy(copy.get(), blocks[open].get(), pool_->block_bytes(group));
      blocks[open] = std::move(copy);
    }
    while (count_of(blocks) * kBlockTokens < slots) blocks.push_back(pool_->acquire(group));
  }
  list_addresses();
}

// A failed allocation may have left some groups with more blocks than others.
void KvCache::list_addresses() {
  addresses_.clear();
  if (blocks_.empty()) return;
  for (const std::vector<Buffer>& blocks : blocks_) {
    for (const Buffer& block : std::span(blocks).first(blocks_.back().size()))
      addresses_.push_back(block.get());
  }
}

std::span<std::byte* const> KvCache::table(int group) const {
  const size_t size = addresses_.size() / blocks_.size();
  return std::span(addresses_).subspan(group * size, size);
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
  const CompactionPlan plan = plan_compaction(path, length_);
  for (int group = 0; group < count_of(blocks_); ++group) {
    pool_->backend().compact_kv(pool_->groups()[group].shape, table(group), plan);
  }
  length_ += path.length;
}

int KvCache::shortest_fork() const {
  int shortest = 0;
  for (int group = 0; group < count_of(blocks_); ++group) {
    const std::vector<Buffer>& blocks = blocks_[group];
    const auto gone = static_cast<int>(
        std::ranges::partition_point(blocks, [](const Buffer& block) { return !block; }) -
        blocks.begin());
    if (gone > 0)
      shortest = std::max(shortest, gone * kBlockTokens + pool_->groups()[group].window - 1);
  }
  return shortest;
}

bool KvCache::slides() const {
  return std::ranges::any_of(pool_->groups(),
                             [](const KvGroup& group) { return group.window > 0; });
}

KvCache KvCache::fork(int length) const {
  KvCache copy(*pool_);
  for (int group = 0; group < count_of(blocks_); ++group) {
    copy.blocks_[group].assign(blocks_[group].begin(),
                               blocks_[group].begin() + ceil_div(length, kBlockTokens));
  }
  copy.list_addresses();
  copy.length_ = length;
  return copy;
}

void KvCache::list(MemoryRegions& regions) const {
  for (int group = 0; group < count_of(blocks_); ++group) {
    const size_t bytes = pool_->block_bytes(group);
    for (const Buffer& block : blocks_[group]) {
      if (block) regions.push_back({block.get(), bytes});
    }
  }
}

void KvCache::save(ArchiveWriter& archive) const {
  archive.put(length_);
  for (int group = 0; group < count_of(blocks_); ++group) {
    for (const Buffer& block : std::span(blocks_[group]).first(ceil_div(length_, kBlockTokens))) {
      archive.put(block != nullptr);
      if (block) archive.blocks.emplace_back(block.get(), pool_->block_bytes(group));
    }
  }
}

void KvCache::load(ArchiveReader& archive, int most) {
  const int saved = archive.get<int>();
  length_ = std::min(saved, most);
  for (int group = 0; group < count_of(blocks_); ++group) {
    for (int slot = 0; slot < saved; slot += kBlockTokens) {
      const bool present = archive.get<bool>();
      const Buffer block = present && slot < length_ ? pool_->acquire(group) : nullptr;
      if (present) archive.read_block({block.get(), block ? pool_->block_bytes(group) : 0});
      if (slot < length_) blocks_[group].push_back(block);
    }
  }
  list_addresses();
}

std::vector<uint16_t> KvCache::contents() const {
  std::vector<uint16_t> halves;
  for (int group = 0; group < count_of(blocks_); ++group) {
    const auto [shape, window] = pool_->groups()[group];
    const size_t per_slot = size_t{2} * shape.layers * shape.heads * shape.head_size;
    for (int slot = first_visible(length_, window); slot < length_; ++slot) {
      halves.resize(halves.size() + per_slot);
      pool_->backend().read_kv(shape, table(group), slot, &halves[halves.size() - per_slot]);
    }
  }
  return halves;
}

}  // namespace kapitsa
