#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace kapitsa {

// Whether the work was done. Our own errors and the file system's both derive from runtime_error.
template <typename Work>
bool succeeds(const Work& work) {
  try {
    work();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

// The files of a DiskCache. A name is the checksum of the file's bytes, so equal blocks are stored
// once and damage shows, and then a hash of that checksum. No other program's file has such a name,
// and a file without one is never read, counted or changed.
class SnapshotFolder {
 public:
  enum class Kind : uint8_t { kSnapshot, kBlock, kPartial };
  struct Name {
    Kind kind;
    uint64_t sum;
  };

  SnapshotFolder(std::filesystem::path folder, int64_t capacity);

  int64_t capacity() const { return capacity_; }
  std::vector<uint64_t> snapshots() const;

  // The file appears only when it is whole. Returns false if it was there already.
  bool write(Name name, std::span<const std::byte> bytes);

  // `key` is that of the checksum. A damaged file throws and is removed, or it would keep a sound
  // one from being written. Reads may come from several threads at once.
  void read(Name name, uint64_t key, std::span<std::byte> into) const;
  std::string read(Name name, uint64_t key) const;

  bool has(Name name) const;
  bool touch(Name name) const;  // marks it as used, if it is there
  void remove(Name name) const;

  // If the folder is over its capacity, removes the least recently used files, but none among the
  // newest `spared` bytes. Listing the folder is slow, so one listing frees room for many writes,
  // and files that other processes have added are noticed only then. Returns whether it listed.
  bool trim(int64_t spared);

 private:
  struct Listed {
    Name name = {};
    std::filesystem::file_time_type used = {};
    int64_t bytes = 0;
  };

  std::filesystem::path path_of(Name name) const;
  std::vector<Listed> list() const;

  std::filesystem::path folder_;
  int64_t capacity_;
  int64_t room_ = -1;  // what may be written before the next listing
};

}  // namespace kapitsa
