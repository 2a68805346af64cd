#pragma once

#include <limits>
#include <utility>

#include "cache/kv_cache.h"
#include "cache/recurrent_state.h"

namespace kapitsa {

// All that a model remembers of one sequence. Each segment is for one pass, and is valid until the
// next call here.
class SequenceCache {
 public:
  SequenceCache(KvPool& pool, RecurrentBytes recurrent)
      : kv_(pool), recurrent_(pool.backend(), recurrent) {}

  int length() const { return kv_.length(); }

  // A chain is part of the sequence for certain, so recurrent layers take it in at once. Commit it
  // after its pass.
  Segment chain(int count) { return with_state(kv_.chain(count)); }
  void commit_chain(int count) { kv_.commit_chain(count); }

  // A tree leaves no trace until one of its paths is committed. It may grow over several passes.
  Segment tree(const KfTree& tree, int first_row = 0) {
    return with_state(kv_.tree(tree, first_row));
  }
  void commit_path(const KfPath& path) {
    kv_.commit_path(path);
    recurrent_.commit(path);
  }

  // The cache is complete only after a pass or Decoder::flush has applied the last committed path.
  bool pending() const { return recurrent_.pending(); }
  const KvCache& kv() const { return kv_; }
  const RecurrentState& recurrent() const { return recurrent_; }

  // Without recurrent or sliding layers, any start of a sequence can be had from the whole.
  bool rewinds() const { return !recurrent_.exists() && !kv_.slides(); }
  int shortest_fork() const { return recurrent_.exists() ? length() : kv_.shortest_fork(); }

  // A copy of a flushed cache, of at least that length.
  SequenceCache fork(int length) const { return {kv_.fork(length), recurrent_.fork()}; }

  void list(MemoryRegions& regions) const {
    kv_.list(regions);
    if (recurrent_.exists())
      regions.push_back({recurrent_.bytes().data(), recurrent_.bytes().size()});
  }

  // As in KvCache.
  void save(ArchiveWriter& archive) const {
    kv_.save(archive);
    recurrent_.save(archive);
  }
  void load(ArchiveReader& archive, int most = std::numeric_limits<int>::max()) {
    kv_.load(archive, most);
    recurrent_.load(archive);
  }

 private:
  SequenceCache(KvCache kv, RecurrentState recurrent)
      : kv_(std::move(kv)), recurrent_(std::move(recurrent)) {}
  Segment with_state(Segment segment) {
    segment.recurrent = recurrent_.begin_pass();
    return segment;
  }

  KvCache kv_;
  RecurrentState recurrent_;
};

// What a SequenceCache of this many tokens takes.
inline int64_t sequence_bytes(const KvPool& pool, RecurrentBytes recurrent, int64_t tokens) {
  return kv_bytes(pool.backend(), pool.groups(), tokens) +
         static_cast<int64_t>(recurrent.footprint());
}

}  // namespace kapitsa
