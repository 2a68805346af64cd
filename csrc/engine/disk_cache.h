#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/prefix_cache.h"
#include "engine/snapshot_folder.h"

namespace kapitsa {

// Keeps snapshots in a folder, so that they outlive the process. A snapshot is a small file that
// lists its blocks, and each block is a file too, which the snapshots of one scope share. Beyond
// the cap, the least recently used files go. Processes may share the folder, and each sees what was
// there when it started.
//
// It is only a cache, so after the constructor a failure of the disk is a miss and not an error.
class DiskCache {
 public:
  struct Settings {
    std::filesystem::path folder;
    std::string identity;  // all that a snapshot's bytes depend on, but for its tokens
    int64_t capacity = 0;
  };

  // `rules` says which prompts a snapshot can serve.
  DiskCache(Settings settings, const PrefixCache& rules);

  // These are as in PrefixCache.
  bool covers(std::span<const Token> tokens, Reader reader);
  void touch(std::span<const Token> prompt, std::span<const int> boundaries, Reader reader);
  bool store(const Snapshot& snapshot);

  // The snapshot that gives the most of these tokens, if that is more than `known`, cut to what it
  // gives. Its cache starts as a copy of `empty`.
  std::optional<Snapshot> load(std::span<const Token> tokens, Reader reader, int known,
                               const SequenceCache& empty,
                               std::span<const std::shared_ptr<Drafter>> drafters);

 private:
  using Key = std::pair<uint64_t, std::vector<Token>>;  // the scope and the tokens
  struct Entry {
    uint64_t sum = 0;  // of its file
    int shortest_fork = 0;
    bool drafting = false;
    std::string record;  // of the ArchiveWriter
    std::vector<uint64_t> blocks;
  };
  // In this order, the snapshots that share most with a prompt are next to where it would go.
  using Entries = std::multimap<Key, Entry>;

  static Coverage coverage_of(const Entries::value_type& item);
  Entries::iterator after(uint64_t scope, std::span<const Token> tokens);
  // The entry that gives the most, and how much. It is end() if none gives more than `known`.
  std::pair<Entries::iterator, int> find(std::span<const Token> tokens, Reader reader, int known);
  void add_entry(uint64_t sum, std::string_view bytes);
  void drop_superseded(const Coverage& newer, uint64_t sum);
  bool touch_files(const Entry& entry) const;
  Snapshot read(const Entries::value_type& item, int length, bool drafting,
                const SequenceCache& empty,
                std::span<const std::shared_ptr<Drafter>> drafters) const;
  using Block = std::pair<uint64_t, std::span<std::byte>>;  // its checksum, and where it goes
  void read_blocks(std::span<const Block> blocks, uint64_t scope) const;

  SnapshotFolder folder_;
  std::string identity_;
  const PrefixCache& rules_;
  Entries entries_;
};

}  // namespace kapitsa
