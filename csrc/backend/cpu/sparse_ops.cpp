#include "backend/cpu/sparse_ops.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backend/cpu/kv_layout.h"
#include "base/pages.h"

namespace kapitsa::cpu {
namespace {

constexpr int kGroupsPerTask = 64;

Rotary rows_of(Rotary rotary, int first, int count) {
  if (rotary.turns.count > 0) rotary.turns = slice(rotary.turns, first, count);
  return rotary;
}

float* index_key(const KvLayer& index, const Segment& segment, int slot) {
  return floats_of(head_of(index.shape, segment.blocks, index.layer, 0), slot);
}

}  // namespace

// The slots of the positions that one row of a segment sees.
class SparseOps::Path {
 public:
  Path(const Segment& segment, int row) : segment_(segment), length_(segment.position(row) + 1) {
    for (; segment.tree != nullptr && row >= 0; row = segment.tree->parent[row]) {
      rows_[segment.tree->depth[row]] = row;
    }
  }

  int length() const { return length_; }
  int slot(int position) const {
    const int depth = position - segment_.history;
    return segment_.tree == nullptr || depth < 0 ? position : segment_.history + rows_[depth];
  }

 private:
  const Segment& segment_;
  int length_;
  std::array<int, kMaxTreeRows> rows_ = {};  // by depth
};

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
  const auto attend_to = [&](const Segment& segment, int layer, int first) {
    KvLayer own = cache;
    own.layer = layer;
    own.segments = {&segment, 1};
    attention_.attend(own, slice(queries, first, segment.count),
                      rows_of(rotary, first, segment.count), slice(out, first, segment.count));
  };
  const int seen_whole = (indexing.groups + 1) * indexing.group_size - 1;
  int first = 0;
  for (int index = 0; index < count_of(cache.segments); ++index) {
    const Segment& segment = cache.segments[index];
    // This may take in some rows of a tree that are beyond the budget. They are written again.
    Segment start = segment;
    if (segment.tree == nullptr) start.count = std::min(start.count, seen_whole - segment.history);
    if (segment.history < seen_whole && start.count > 0) attend_to(start, cache.layer, first);

    Indexing own = indexing;
    own.cache.segments = indexing.cache.segments.subspan(index, 1);
    for (int at = 0; at < segment.count; ++at) {
      const Path path(segment, segment.first + at);
      if (path.length() <= seen_whole) continue;
      choose_groups(own, path, first + at);
      KvLayer source = cache;
      source.segments = {&segment, 1};
      attend_to(gather(source, indexing.group_size, path), 0, first + at);
    }
    first += segment.count;
  }
}

// Leaves the best groups in chosen_, in the order of their positions.
void SparseOps::choose_groups(const Indexing& indexing, const Path& path, int input) {
  const int size = indexing.keys.width;
  queries_.resize(indexing.queries.width);
  for (int at = 0; at < indexing.queries.width; at += size) {
    kernels_.rotate_head(row_of(indexing.queries, input) + at, size, indexing.query_rotary, input,
                         &queries_[at]);
  }
  const int groups = path.length() / indexing.group_size;
  scores_.resize(groups);
  pool_.run(static_cast<int>(ceil_div(groups, kGroupsPerTask)), [&](int task, int /*thread*/) {
    const int end = std::min(groups, (task + 1) * kGroupsPerTask);
    for (int group = task * kGroupsPerTask; group < end; ++group) {
      const float* key = index_key(indexing.cache, indexing.cache.segments[0],
                                   path.slot((group + 1) * indexing.group_size - 1));
      float score = 0;  // which is never a NaN, so that sorting is safe
      for (int at = 0; at < count_of(queries_); at += size) {
        score += std::max(0.0F, kernels_.dot(&queries_[at], key, size));
      }
      scores_[group] = score;
    }
  });
  chosen_.resize(groups);
  std::iota(chosen_.begin(), chosen_.end(), 0);
  std::ranges::nth_element(chosen_, chosen_.begin() + indexing.groups, {},
                           [&](int group) { return std::pair(-scores_[group], group); });
  chosen_.resize(indexing.groups);
  std::ranges::sort(chosen_);
  chosen_.push_back(groups);  // the unfinished one, which may be empty
}

// Returns a chain of one row in layer 0, whose history is what the row has chosen.
Segment SparseOps::gather(const KvLayer& cache, int group_size, const Path& path) {
  const int length = (count_of(chosen_) - 1) * group_size + path.length() % group_size;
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
    const KvHead from = head_of(cache.shape, cache.segments[0].blocks, cache.layer, head);
    std::array<int, kBlockTokens> slots = {};
    const int count = std::min(kBlockTokens, length - first);
    for (int at = first; at < first + count; ++at) {
      slots[at - first] = path.slot(chosen_[at / group_size] * group_size + at % group_size);
    }
    KvOps::copy_slots(cache.shape.type, from, std::span(slots).first(count),
                      head_of(cache.shape, blocks_, 0, head), first);
  });
  return {.blocks = blocks_, .history = length - 1, .count = 1};
}

}  // namespace kapitsa::cpu
