#include "engine/disk_cache.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "base/checksum.h"
#include "base/file.h"

namespace kapitsa {
namespace {

namespace fs = std::filesystem;

constexpr int kReaders = 4;
constexpr const char* kSnapshotSuffix = ".snapshot";
constexpr const char* kBlockSuffix = ".block";
constexpr const char* kPartialSuffix = ".partial";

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

bool touch(const fs::path& file) {
  std::error_code error;
  fs::last_write_time(file, fs::file_time_type::clock::now(), error);
  return !error;
}

void discard(const fs::path& file) {
  std::error_code ignored;
  fs::remove(file, ignored);
}

}  // namespace

DiskCache::DiskCache(Settings settings, const PrefixCache& rules)
    : settings_(std::move(settings)), rules_(rules) {
  trim();
  for (const fs::directory_entry& found : fs::directory_iterator(settings_.folder)) {
    if (found.path().extension() == kSnapshotSuffix) succeeds([&] { add_entry(found.path()); });
  }
}

void DiskCache::add_entry(const fs::path& file) {
  const std::string bytes = read_whole(file);
  ByteReader reader(bytes);
  if (reader.get_text() != settings_.identity) return;
  entries_.push_back({.file = file,
                      .tokens = reader.get_list<Token>(),
                      .shortest_fork = reader.get<int>(),
                      .drafting = reader.get<bool>(),
                      .record = std::string(reader.get_text()),
                      .blocks = reader.get_list<uint64_t>()});
}

bool DiskCache::covers(std::span<const Token> tokens, bool drafting) const {
  return std::ranges::any_of(entries_, [&](const Entry& entry) {
    return rules_.usable(entry.coverage(), tokens, drafting) == count_of(tokens) && is_whole(entry);
  });
}

bool DiskCache::store(const Snapshot& snapshot) {
  ArchiveWriter archive;
  snapshot.cache.save(archive);
  for (const auto& session : snapshot.sessions) {
    archive.put(session != nullptr);
    if (session) session->save(archive);
  }
  size_t size = archive.bytes().size() + snapshot.tokens.size() * sizeof(Token);
  for (const auto block : archive.blocks) size += block.size() + sizeof(uint64_t);
  if (std::cmp_greater(size, settings_.capacity)) return false;

  const Coverage coverage = snapshot.coverage();
  succeeds([&] {
    std::vector<uint64_t> sums;
    sums.reserve(archive.blocks.size());
    for (const auto block : archive.blocks) sums.push_back(write_file(block, kBlockSuffix));
    ByteWriter list;
    list.put_text(settings_.identity);
    list.put_list<Token>(snapshot.tokens);
    list.put(coverage.shortest_fork);
    list.put(coverage.drafting);
    list.put_text(archive.bytes());
    list.put_list<uint64_t>(sums);
    const fs::path file = path_of(
        write_file(std::as_bytes(std::span(list.bytes())), kSnapshotSuffix), kSnapshotSuffix);
    std::erase_if(entries_, [&](const Entry& old) {
      const bool covered =
          rules_.usable(coverage, old.tokens, old.drafting) == count_of(old.tokens);
      if (covered && old.file != file) discard(old.file);
      return covered;
    });
    add_entry(file);
  });
  succeeds([&] { trim(); });
  return true;
}

std::optional<Snapshot> DiskCache::load(std::span<const Token> tokens, bool drafting, int known,
                                        const SequenceCache& empty,
                                        std::span<const std::shared_ptr<Drafter>> drafters) {
  const auto gives = [&](const Entry& entry) {
    return rules_.usable(entry.coverage(), tokens, drafting);
  };
  while (true) {
    const auto best = std::ranges::max_element(entries_, {}, gives);
    if (best == entries_.end() || gives(*best) <= known) return std::nullopt;
    std::optional<Snapshot> snapshot;
    if (succeeds([&] { snapshot = read(*best, gives(*best), drafting, empty, drafters); }))
      return snapshot;
    // What damaged one block may have damaged others, and they must all be written again.
    for (const uint64_t sum : best->blocks)
      succeeds([&] { read_whole(path_of(sum, kBlockSuffix)); });
    discard(best->file);
    entries_.erase(best);
  }
}

Snapshot DiskCache::read(const Entry& entry, int length, bool drafting, const SequenceCache& empty,
                         std::span<const std::shared_ptr<Drafter>> drafters) const {
  std::vector<Block> blocks;
  size_t next = 0;
  ArchiveReader archive = {ByteReader(entry.record), [&](std::span<std::byte> into) {
                             require(next < entry.blocks.size(), entry.file,
                                     " lists too few blocks");
                             const fs::path file = path_of(entry.blocks[next++], kBlockSuffix);
                             if (!into.empty()) blocks.emplace_back(file, into);
                           }};
  Snapshot snapshot = {{entry.tokens.begin(), entry.tokens.begin() + length}, empty.fork(0), {}};
  snapshot.cache.load(archive, length);
  for (const auto& drafter : drafters.first(drafting && entry.drafting ? drafters.size() : 0)) {
    auto& session = snapshot.sessions.emplace_back(archive.get<bool>() ? drafter->open() : nullptr);
    if (session) session->load(archive);
  }
  read_blocks(blocks);
  for (const auto& [file, into] : blocks) touch(file);
  touch(entry.file);
  return snapshot;
}

// Several at once, so that waiting for the disk overlaps page faults and checksums.
void DiskCache::read_blocks(std::span<const Block> blocks) const {
  std::atomic<size_t> next = 0;
  std::array<std::future<void>, kReaders> readers;
  for (std::future<void>& reader : readers) {
    reader = std::async([&] {
      for (size_t at = next++; at < blocks.size(); at = next++) {
        read_file(blocks[at].first, blocks[at].second);
      }
    });
  }
  for (std::future<void>& reader : readers) reader.get();
}

// A file appears only when it is whole, and one that is there already is not written again.
uint64_t DiskCache::write_file(std::span<const std::byte> bytes, const char* suffix) const {
  const uint64_t sum = checksum(bytes, 0);
  const fs::path file = path_of(sum, suffix);
  if (!touch(file)) {
    const fs::path partial = path_of(mix(sum, ::getpid()), kPartialSuffix);
    File(partial, File::Mode::kCreatePrivate).write(0, bytes);
    touch(partial);  // by the clock that orders the others, which is finer than the kernel's
    fs::rename(partial, file);
  }
  return sum;
}

// A damaged file is removed, or it would keep a sound one from being written.
void DiskCache::read_file(const fs::path& file, std::span<std::byte> into) const {
  const File opened(file, File::Mode::kRead);
  const bool whole = std::cmp_equal(opened.size(), into.size());
  if (whole) opened.read(0, into);
  if (whole && path_of(checksum(into, 0), "").stem() == file.stem()) return;
  discard(file);
  fail(file, " is damaged");
}

std::string DiskCache::read_whole(const fs::path& file) const {
  std::string bytes(fs::file_size(file), '\0');
  read_file(file, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

fs::path DiskCache::path_of(uint64_t sum, const char* suffix) const {
  std::ostringstream name;
  name << std::hex << sum << suffix;
  return settings_.folder / name.str();
}

void DiskCache::trim() {
  std::vector<std::tuple<fs::file_time_type, fs::path, int64_t>> files;
  int64_t total = 0;
  for (const fs::directory_entry& found : fs::directory_iterator(settings_.folder)) {
    const fs::path suffix = found.path().extension();
    if (suffix != kSnapshotSuffix && suffix != kBlockSuffix && suffix != kPartialSuffix) continue;
    succeeds([&] {  // another process may have just removed it
      total += std::get<int64_t>(
          files.emplace_back(found.last_write_time(), found.path(), found.file_size()));
    });
  }
  if (total <= settings_.capacity) return;
  std::ranges::sort(files);
  for (const auto& [time, file, bytes] : files) {
    if (total <= settings_.capacity) break;
    discard(file);
    total -= bytes;
  }
  std::erase_if(entries_, [](const Entry& entry) { return !fs::exists(entry.file); });
}

// This process or another may have removed some of its files.
bool DiskCache::is_whole(const Entry& entry) const {
  return fs::exists(entry.file) && std::ranges::all_of(entry.blocks, [&](uint64_t sum) {
           return fs::exists(path_of(sum, kBlockSuffix));
         });
}

}  // namespace kapitsa
