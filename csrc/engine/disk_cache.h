#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/prefix_cache.h"

namespace kapitsa {

// Keeps snapshots in a folder, so that they outlive the process. A snapshot is a small file that
// lists its blocks, and each block is a file too. Every file is named by its checksum: so snapshots
// share their common blocks, and a damaged file is never used. Beyond the cap, the least recently
// used files go. Processes may share the folder, and each sees what was there when it started.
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

  bool covers(std::span<const Token> tokens, bool drafting) const;

  // Returns false if it alone is beyond the cap.
  bool store(const Snapshot& snapshot);

  // The snapshot that gives the most of these tokens, if that is more than `known`, cut to what it
  // gives. Its cache starts as a copy of `empty`.
  std::optional<Snapshot> load(std::span<const Token> tokens, bool drafting, int known,
                               const SequenceCache& empty,
                               std::span<const std::shared_ptr<Drafter>> drafters);

 private:
  struct Entry {
    std::filesystem::path file;
    std::vector<Token> tokens;
    int shortest_fork = 0;
    bool drafting = false;
    std::string record;  // of the ArchiveWriter
    std::vector<uint64_t> blocks;

    Coverage coverage() const { return {tokens, shortest_fork, drafting}; }
  };

  void add_entry(const std::filesystem::path& file);
  Snapshot read(const Entry& entry, int length, bool drafting, const SequenceCache& empty,
                std::span<const std::shared_ptr<Drafter>> drafters) const;
  uint64_t write_file(std::span<const std::byte> bytes, const char* suffix) const;
  using Block = std::pair<std::filesystem::path, std::span<std::byte>>;  // and where it goes
  void read_blocks(std::span<const Block> blocks) const;
  void read_file(const std::filesystem::path& file, std::span<std::byte> into) const;
  std::string read_whole(const std::filesystem::path& file) const;
  std::filesystem::path path_of(uint64_t sum, const char* suffix) const;
  void trim();
  bool is_whole(const Entry& entry) const;

  Settings settings_;
  const PrefixCache& rules_;
  std::vector<Entry> entries_;
};

}  // namespace kapitsa
