#include "backend/cpu/sparse_ops.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backend/cpu/kv_layout.h"
#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

constexpr int kGroupsPerTask = 64;
constexpr int kRowsAtOnce = 16;  // that choose their groups together, and so share the keys' reads
constexpr int kGroupsAhead = 2;

float* index_key(const KvLayer& index, const Segment& segment, int slot) {
  return floats_of(head_of(index.shape, segment.blocks, index.layer, 0), slot);
}

}  // namespace

SparseOps::Path::Path(const Segment& segment, int row)
    : segment_(&segment), length_(segment.position(row) + 1) {
  for (; segment.tree != nullptr && row >= 0; row = segment.tree->parent[row]) {
    rows_[segment.tree->depth[row]] = row;
  }
}

int SparseOps::Path::slot(int position) const {
  const int depth = position - segment_->history;
  return segment_->tree == nullptr || depth < 0 ? position : segment_->history + rows_[depth];
}

void SparseOps::store_index(const Indexing& indexing) const {
  const int size = indexing.keys.width;
  int input = 0;
  for (const Segment& segment : indexing.cache.segments) {
    for (int row = segment.first; row < segment.first + segment.count; ++row, ++input) {
      float* own = index_key(indexing.cache, segment, segment.history + row);
      std::copy_n(row_of(indexing.keys, input), size, own);
      const Path path(segment, row);
      if (path.length() % indexing.group_size != 0) continue;
      for (int at = path.length() - indexing.group_size; at < path.length() - 1; ++at) {
        kernels_.add_scaled(index_key(indexing.cache, segment, path.slot(at)), 1, size, own);
      }
      for (int at = 0; at < size; ++at) own[at] /= static_cast<float>(indexing.group_size);
      kernels_.rotate_head(own, size, indexing.key_rotary, input, own);
    }
  }
}

void SparseOps::attend(const KvLayer& cache, const Indexing& indexing, Rows queries,
                       const Rotary& rotary, Rows out) {
  int input = 0;
  for (int index = 0; index < count_of(cache.segments); ++index) {
    const Segment& segment = cache.segments[index];
    for (int at = 0; at < segment.count;) {
      rows_.clear();
      for (; at < segment.count && count_of(rows_) < kRowsAtOnce; ++at, ++input) {
        const Path path(segment, segment.first + at);
        if (path.length() > indexing.longest_seen_whole()) rows_.push_back({path, input});
      }
      if (rows_.empty()) continue;
      score_groups(indexing, indexing.cache.segments[index]);
      choose_groups(indexing);
      for (int row = 0; row < count_of(rows_); ++row) {
        const Segment chosen = gather(cache, segment, indexing, row);
        KvLayer own = cache;
        own.layer = 0;
        own.segments = {&chosen, 1};
        const int first = rows_[row].input;
        attention_.attend(
            own, {.queries = slice(queries, first, 1), .query_rotary = slice(rotary, first, 1)},
            slice(out, first, 1));
      }
    }
  }
}

void SparseOps::score_groups(const Indexing& indexing, const Segment& index) {
  const int size = indexing.keys.width;
  const int width = indexing.queries.width;
  const int group_size = indexing.group_size;
  queries_.resize(rows_.size() * width);
  most_groups_ = 0;
  for (int row = 0; row < count_of(rows_); ++row) {
    const auto& [path, input] = rows_[row];
    for (int at = 0; at < width; at += size) {
      kernels_.rotate_head(row_of(indexing.queries, input) + at, size, indexing.query_rotary, input,
                           &queries_[row * width + at]);
    }
    most_groups_ = std::max(most_groups_, path.length() / group_size);
  }
  ranks_.resize(rows_.size() * most_groups_);
  pool_.run(static_cast<int>(ceil_div(most_groups_, kGroupsPerTask)), [&](int task, int) {
    const int end = std::min(most_groups_, (task + 1) * kGroupsPerTask);
    for (int group = task * kGroupsPerTask; group < end; ++group) {
      const int last = (group + 1) * group_size - 1;
      const float* ahead = index_key(indexing.cache, index,
                                     std::min(last + kGroupsAhead * group_size, index.history));
      for (int at = 0; at < size; at += kLanes) __builtin_prefetch(ahead + at);
      for (int row = 0; row < count_of(rows_); ++row) {
        if (last >= rows_[row].path.length()) continue;
        const float* key = index_key(indexing.cache, index, rows_[row].path.slot(last));
        float score = 0;  // which is never negative or a NaN, so its bits are in its order
        for (int at = row * width; at < (row + 1) * width; at += size) {
          score += std::max(0.0F, kernels_.dot(&queries_[at], key, size));
        }
        ranks_[static_cast<size_t>(row) * most_groups_ + group] =
            uint64_t{~std::bit_cast<uint32_t>(score)} << 32 | static_cast<uint32_t>(group);
      }
    }
  });
}

// Leaves each row's best groups in the order of their positions, and then its unfinished one.
void SparseOps::choose_groups(const Indexing& indexing) {
  chosen_.resize(rows_.size() * (indexing.groups + 1));
  sorted_.resize(ranks_.size());
  pool_.run(count_of(rows_), [&](int row, int /*thread*/) {
    const int groups = rows_[row].path.length() / indexing.group_size;
    const uint64_t* ranks = &ranks_[static_cast<size_t>(row) * most_groups_];
    uint64_t* sorted = &sorted_[static_cast<size_t>(row) * most_groups_];
    std::copy_n(ranks, groups, sorted);
    std::nth_element(sorted, sorted + indexing.groups, sorted + groups);
    const uint64_t first_left_out = sorted[indexing.groups];
    int* chosen = &chosen_[static_cast<size_t>(row) * (indexing.groups + 1)];
    for (int group = 0; group < groups; ++group) {
      *chosen = group;
      chosen += ranks[group] < first_left_out ? 1 : 0;
    }
    *chosen = groups;
  });
}

// Returns a chain of one row in layer 0, whose history is what the row has chosen.
Segment SparseOps::gather(const KvLayer& cache, const Segment& segment, const Indexing& indexing,
                          int row) {
  const Path& path = rows_[row].path;
  const int* chosen = &chosen_[static_cast<size_t>(row) * (indexing.groups + 1)];
  const int group_size = indexing.group_size;
  const int length = indexing.seen(path.length());
  const size_t block_bytes = head_bytes(cache.shape) * cache.shape.heads;
  blocks_.resize(ceil_div(length, kBlockTokens));
  if (gathered_bytes_ < blocks_.size() * block_bytes) {
    gathered_ = allocate_pages((blocks_.size() + 1) * block_bytes);
    gathered_bytes_ = (blocks_.size() + 1) * block_bytes;
  }
  for (size_t at = 0; at < blocks_.size(); ++at) blocks_[at] = gathered_.get() + at * block_bytes;

  pool_.run(count_of(blocks_) * cache.shape.heads, [&](int task, int /*thread*/) {
    const int head = task / count_of(blocks_);
    const int first = task % count_of(blocks_) * kBlockTokens;
    const KvHead from = head_of(cache.shape, segment.blocks, cache.layer, head);
    std::array<int, kBlockTokens> slots = {};
    const int count = std::min(kBlockTokens, length - first);
    for (int at = 0, group = first / group_size, place = first % group_size; at < count; ++at) {
      slots[at] = path.slot(chosen[group] * group_size + place);
      if (++place < group_size) continue;
      place = 0;
      ++group;
    }
    KvOps::copy_slots(cache.shape.type, from, std::span(slots).first(count),
                      head_of(cache.shape, blocks_, 0, head), first);
  });
  return {.blocks = blocks_, .history = length - 1, .count = 1};
}

}  // namespace kapitsa::cpu
