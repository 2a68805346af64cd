#include "engine/disk_cache.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <iterator>
#include <utility>

#include "base/checksum.h"

namespace kapitsa {
namespace {

constexpr int kReaders = 4;

SnapshotFolder::Name snapshot_file(uint64_t sum) { return {SnapshotFolder::Kind::kSnapshot, sum}; }
SnapshotFolder::Name block_file(uint64_t sum) { return {SnapshotFolder::Kind::kBlock, sum}; }

}  // namespace

DiskCache::DiskCache(Settings settings, const PrefixCache& rules)
    : folder_(std::move(settings.folder), settings.capacity),
      identity_(std::move(settings.identity)),
      rules_(rules) {
  for (const uint64_t sum : folder_.snapshots()) {
    succeeds([&] { add_entry(sum, folder_.read(snapshot_file(sum), 0)); });
  }
}

void DiskCache::add_entry(uint64_t sum, std::string_view bytes) {
  ByteReader reader(bytes);
  if (reader.get_text() != identity_) return;
  Key key = {reader.get<uint64_t>(), reader.get_list<Token>()};
  entries_.emplace(std::move(key), Entry{.sum = sum,
                                         .shortest_fork = reader.get<int>(),
                                         .drafting = reader.get<bool>(),
                                         .record = std::string(reader.get_text()),
                                         .blocks = reader.get_list<uint64_t>()});
}

Coverage DiskCache::coverage_of(const Entries::value_type& item) {
  const auto& [key, entry] = item;
  return {key.second, entry.shortest_fork, {key.first, entry.drafting}};
}

DiskCache::Entries::iterator DiskCache::after(uint64_t scope, std::span<const Token> tokens) {
  return entries_.upper_bound({scope, {tokens.begin(), tokens.end()}});
}

std::pair<DiskCache::Entries::iterator, int> DiskCache::find(std::span<const Token> tokens,
                                                             Reader reader, int known) {
  auto best = entries_.end();
  const auto may_go_on = [&](Entries::iterator at) {
    const Coverage coverage = coverage_of(*at);
    if (coverage.shared_with(tokens, reader) <= known) return false;
    if (const int length = rules_.usable(coverage, tokens, reader); length > known) {
      best = at;
      known = length;
    }
    return true;
  };
  const auto middle = after(reader.scope, tokens);
  for (auto at = middle; at != entries_.begin() && may_go_on(std::prev(at));) --at;
  for (auto at = middle; at != entries_.end() && may_go_on(at);) ++at;
  return {best, known};
}

// Marks the entry's files as used, and returns whether they all still exist. This process or
// another may have removed some.
bool DiskCache::touch_files(const Entry& entry) const {
  const auto touch_block = [&](uint64_t sum) { return folder_.touch(block_file(sum)); };
  return std::ranges::all_of(entry.blocks, touch_block) && folder_.touch(snapshot_file(entry.sum));
}

bool DiskCache::covers(std::span<const Token> tokens, Reader reader) {
  while (true) {
    const auto found = find(tokens, reader, count_of(tokens) - 1).first;
    if (found == entries_.end()) return false;
    if (touch_files(found->second)) return true;
    folder_.remove(snapshot_file(found->second.sum));
    entries_.erase(found);
  }
}

void DiskCache::touch(std::span<const Token> prompt, std::span<const int> boundaries,
                      Reader reader) {
  for (size_t at = boundaries.size(); at > 0; --at) {
    const int length = std::clamp(boundaries[at - 1], 0, count_of(prompt));
    const auto found = find(prompt.first(length), reader, 0).first;
    if (found != entries_.end()) touch_files(found->second);
  }
}

bool DiskCache::store(const Snapshot& snapshot) {
  ArchiveWriter archive;
  snapshot.cache.save(archive);
  for (const auto& session : snapshot.sessions) {
    archive.put(session != nullptr);
    if (session) session->save(archive);
  }
  int64_t size = 0;
  std::vector<uint64_t> sums;
  for (const auto block : archive.blocks) {
    size += std::ssize(block);
    if (size > folder_.capacity()) return false;
    sums.push_back(checksum(block, snapshot.scope));
  }
  const Coverage coverage = snapshot.coverage();
  ByteWriter list;
  list.put_text(identity_);
  list.put(snapshot.scope);
  list.put_list<Token>(snapshot.tokens);
  list.put(coverage.shortest_fork);
  list.put(coverage.writer.drafting);
  list.put_text(archive.bytes());
  list.put_list<uint64_t>(sums);
  const auto listed = std::as_bytes(std::span(list.bytes()));
  size += std::ssize(listed);
  if (size > folder_.capacity()) return false;

  const uint64_t sum = checksum(listed, 0);
  std::vector<uint64_t> added;
  const bool written = succeeds([&] {
    for (size_t at = 0; at < sums.size(); ++at) {
      if (folder_.write(block_file(sums[at]), archive.blocks[at])) added.push_back(sums[at]);
    }
    folder_.write(snapshot_file(sum), listed);
  });
  if (!written) {
    for (const uint64_t block : added) folder_.remove(block_file(block));
    return true;
  }
  drop_superseded(coverage, sum);
  add_entry(sum, list.bytes());
  succeeds([&] {
    if (!folder_.trim(size)) return;
    std::erase_if(entries_,
                  [&](const auto& item) { return !folder_.has(snapshot_file(item.second.sum)); });
  });
  return true;
}

// Removes the snapshots that the newer one makes needless. Only a snapshot whose tokens are a
// prefix of the newer one's can be such, so the search skips all others.
void DiskCache::drop_superseded(const Coverage& newer, uint64_t sum) {
  for (auto next = after(newer.writer.scope, newer.tokens); next != entries_.begin();) {
    const auto at = std::prev(next);
    const Coverage old = coverage_of(*at);
    const int common = old.shared_with(newer.tokens, newer.writer);
    if (common == 0) return;
    if (common < count_of(old.tokens)) {
      next = after(newer.writer.scope, newer.tokens.first(common));
    } else if (rules_.supersedes(newer, old)) {
      if (at->second.sum != sum) folder_.remove(snapshot_file(at->second.sum));
      entries_.erase(at);
    } else {
      next = at;
    }
  }
}

std::optional<Snapshot> DiskCache::load(std::span<const Token> tokens, Reader reader, int known,
                                        const SequenceCache& empty,
                                        std::span<const std::shared_ptr<Drafter>> drafters) {
  while (true) {
    const auto found = find(tokens, reader, known);
    const auto best = found.first;
    if (best == entries_.end()) return std::nullopt;
    std::optional<Snapshot> snapshot;
    if (succeeds([&] { snapshot = read(*best, found.second, reader.drafting, empty, drafters); }))
      return snapshot;
    // What damaged one block may have damaged others, and they must all be written again.
    for (const uint64_t sum : best->second.blocks)
      succeeds([&] { folder_.read(block_file(sum), reader.scope); });
    folder_.remove(snapshot_file(best->second.sum));
    entries_.erase(best);
  }
}

Snapshot DiskCache::read(const Entries::value_type& item, int length, bool drafting,
                         const SequenceCache& empty,
                         std::span<const std::shared_ptr<Drafter>> drafters) const {
  const auto& [scope, tokens] = item.first;
  const Entry& entry = item.second;
  std::vector<Block> blocks;
  size_t next = 0;
  ArchiveReader archive = {ByteReader(entry.record), [&](std::span<std::byte> into) {
                             require(next < entry.blocks.size(), "a snapshot lists too few blocks");
                             const uint64_t sum = entry.blocks[next++];
                             if (!into.empty()) blocks.emplace_back(sum, into);
                           }};
  Snapshot snapshot = {scope, {tokens.begin(), tokens.begin() + length}, empty.fork(0), {}};
  snapshot.cache.load(archive, length);
  for (const auto& drafter : drafters.first(drafting && entry.drafting ? drafters.size() : 0)) {
    auto& session = snapshot.sessions.emplace_back(archive.get<bool>() ? drafter->open() : nullptr);
    if (session) session->load(archive);
  }
  read_blocks(blocks, scope);
  for (const auto& [sum, into] : blocks) folder_.touch(block_file(sum));
  folder_.touch(snapshot_file(entry.sum));
  return snapshot;
}

// Several at once, so that waiting for the disk overlaps page faults and checksums.
void DiskCache::read_blocks(std::span<const Block> blocks, uint64_t scope) const {
  std::atomic<size_t> next = 0;
  std::array<std::future<void>, kReaders> readers;
  for (std::future<void>& reader : readers) {
    reader = std::async([&] {
      for (size_t at = next++; at < blocks.size(); at = next++) {
        folder_.read(block_file(blocks[at].first), scope, blocks[at].second);
      }
    });
  }
  for (std::future<void>& reader : readers) reader.get();
}

}  // namespace kapitsa
