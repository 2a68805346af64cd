#include "engine/prefix_cache.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace kapitsa {

int common_start(std::span<const Token> a, std::span<const Token> b) {
  return static_cast<int>(std::ranges::mismatch(a, b).in1 - a.begin());
}

void PrefixCache::set_capacity(size_t bytes) {
  capacity_ = bytes;
  while (bytes_ > capacity_ || entries_.size() > most_entries_) erase(std::prev(entries_.end()));
}

void PrefixCache::set_most_entries(size_t entries) {
  most_entries_ = entries;
  set_capacity(capacity_);
}

int PrefixCache::kv_blocks() const {
  MemoryRegions blocks;
  for (const Entry& entry : entries_) entry.snapshot.cache.kv().list(blocks);
  std::ranges::sort(blocks, {}, &MemoryRegion::address);
  return static_cast<int>(std::ranges::unique(blocks, {}, &MemoryRegion::address).begin() -
                          blocks.begin());
}

int PrefixCache::usable(const Coverage& snapshot, std::span<const Token> tokens,
                        Reader reader) const {
  if (reader.drafting && !snapshot.writer.drafting && drafters_ != Drafter::Memory::kNone) return 0;
  const int common = snapshot.shared_with(tokens, reader);
  const bool cuts = common >= snapshot.shortest_fork && drafters_rewind(reader.drafting);
  return cuts || common == count_of(snapshot.tokens) ? common : 0;
}

bool PrefixCache::supersedes(const Coverage& newer, const Coverage& older) const {
  return newer.shortest_fork <= older.shortest_fork &&
         usable(newer, older.tokens, older.writer) == count_of(older.tokens);
}

PrefixCache::Match PrefixCache::find(std::span<const Token> prompt, Reader reader) {
  const std::span<const Token> wanted = prompt.first(prompt.size() - 1);
  Match match;
  for (auto& [snapshot, regions] : entries_) {
    const Coverage coverage = snapshot.coverage();
    match.shared = std::max(match.shared, coverage.shared_with(wanted, reader));
    if (const int length = usable(coverage, wanted, reader); length > match.length) {
      match.snapshot = &snapshot;
      match.length = length;
    }
  }
  return match;
}

void PrefixCache::touch(std::span<const Token> prompt, std::span<const int> boundaries,
                        Reader reader) {
  const auto touch_best = [&](int length) {
    const Snapshot* best = find(prompt.first(length + 1), reader).snapshot;
    const auto found =
        std::ranges::find(entries_, best, [](const Entry& entry) { return &entry.snapshot; });
    if (found != entries_.end()) entries_.splice(entries_.begin(), entries_, found);
  };
  const int last = count_of(prompt) - 1;
  touch_best(last);
  for (size_t at = boundaries.size(); at > 0; --at) {
    touch_best(std::clamp(boundaries[at - 1], 0, last));
  }
}

bool PrefixCache::covers(std::span<const Token> tokens, Reader reader) {
  const auto found = std::ranges::find_if(entries_, [&](const Entry& entry) {
    return usable(entry.snapshot.coverage(), tokens, reader) == count_of(tokens);
  });
  if (found == entries_.end()) return false;
  entries_.splice(entries_.begin(), entries_, found);
  return true;
}

bool PrefixCache::store(Snapshot snapshot) {
  MemoryRegions regions = {{snapshot.tokens.data(), snapshot.tokens.size() * sizeof(Token)}};
  snapshot.cache.list(regions);
  for (const auto& session : snapshot.sessions) {
    if (session) session->list(regions);
  }
  size_t size = 0;
  for (const MemoryRegion& region : regions) size += region.bytes;
  if (size > capacity_) return false;

  const Coverage coverage = snapshot.coverage();
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    entry = supersedes(coverage, entry->snapshot.coverage()) ? erase(entry) : std::next(entry);
  }
  entries_.push_front({std::move(snapshot), std::move(regions)});
  for (const auto [address, bytes] : entries_.front().regions) {
    if (holders_[address]++ == 0) bytes_ += bytes;
  }
  set_capacity(capacity_);
  return true;
}

PrefixCache::Entries::iterator PrefixCache::erase(Entries::iterator entry) {
  for (const auto [address, bytes] : entry->regions) {
    if (--holders_[address] > 0) continue;
    holders_.erase(address);
    bytes_ -= bytes;
  }
  return entries_.erase(entry);
}

}  // namespace kapitsa
