#pragma once

#include <list>
#include <memory>
#include <span>
#include <unordered_map>
#include <vector>

#include "cache/sequence_cache.h"
#include "draft/drafter.h"

namespace kapitsa {

int common_start(std::span<const Token> a, std::span<const Token> b);

// The sequence that asks for a snapshot, or that left one.
struct Reader {
  uint64_t scope = 0;  // its CacheScope's key
  bool drafting = false;
};

// What decides which prompts a snapshot can serve.
struct Coverage {
  std::span<const Token> tokens;
  int shortest_fork = 0;
  Reader writer;

  // To a reader of another scope, it has nothing in common with any prompt.
  int shared_with(std::span<const Token> prompt, Reader reader) const {
    return reader.scope == writer.scope ? common_start(tokens, prompt) : 0;
  }
};

// What the target and the drafters remember of some tokens, with nothing pending.
struct Snapshot {
  uint64_t scope;
  std::vector<Token> tokens;
  SequenceCache cache;
  std::vector<std::unique_ptr<DraftSession>> sessions;  // none from plain decoding; some are null

  Coverage coverage() const { return {tokens, cache.shortest_fork(), {scope, !sessions.empty()}}; }
};

// Keeps snapshots for later prompts of their scope that start with the same tokens. When they take
// more memory than the cap, the least recently used go. KV blocks that several share count once.
//
// Keys and values can be cut at any position, but recurrent state cannot. A snapshot that has any,
// the target's or a drafter's, serves only a prompt that continues all of it. One with sliding
// layers can be cut only as far back as it still has their keys.
class PrefixCache {
 public:
  struct Match {
    Snapshot* snapshot = nullptr;
    int length = 0;  // what can be had from it
    int shared = 0;  // the longest start that the prompt has in common with any snapshot
  };

  // `drafters` is the most demanding of the engine's drafters.
  explicit PrefixCache(Drafter::Memory drafters) : drafters_(drafters) {}

  void set_capacity(size_t bytes);
  void set_most_entries(size_t entries);
  size_t capacity() const { return capacity_; }
  size_t bytes() const { return bytes_; }
  int kv_blocks() const;  // of the target

  // Whether a sequence can be cut anywhere, however long it grows; and whether to this length now.
  bool rewinds(const SequenceCache& cache, bool drafting) const {
    return cache.rewinds() && drafters_rewind(drafting);
  }
  bool can_cut(const SequenceCache& cache, bool drafting, int length) const {
    return length >= cache.shortest_fork() && drafters_rewind(drafting);
  }

  // How many of these tokens can be had from a snapshot.
  int usable(const Coverage& snapshot, std::span<const Token> tokens, Reader reader) const;

  // Whether the newer serves every prompt as well as the older does. It may hold all of the older's
  // tokens and still not, since its sliding layers have moved on.
  bool supersedes(const Coverage& newer, const Coverage& older) const;

  // The last token is always left, since its pass gives the first of the reply.
  Match find(std::span<const Token> prompt, Reader reader);

  // Marks as used the prompt's match, and the snapshots that would serve if a later prompt parted
  // from it at one of the boundaries. So the ones after a system prompt and after the last question
  // outlast any chain of tool calls, while those inside the chain age.
  void touch(std::span<const Token> prompt, std::span<const int> boundaries, Reader reader);

  // Whether a snapshot of these tokens would add nothing.
  bool covers(std::span<const Token> tokens, Reader reader);

  // Returns false if it alone is beyond the cap.
  bool store(Snapshot snapshot);

 private:
  struct Entry {
    Snapshot snapshot;
    MemoryRegions regions;
  };
  using Entries = std::list<Entry>;

  bool drafters_rewind(bool drafting) const {
    return !drafting || drafters_ != Drafter::Memory::kFixed;
  }
  Entries::iterator erase(Entries::iterator entry);

  Drafter::Memory drafters_;
  size_t capacity_ = 0;
  size_t most_entries_ = 1024;  // a lookup visits each
  size_t bytes_ = 0;
  Entries entries_;  // the most recently used first
  std::unordered_map<const void*, int> holders_;
};

}  // namespace kapitsa
