#include "traffic.h"

#include <cstring>
#include <map>
#include <set>
#include <unordered_set>
#include <vector>

#include "controls.h"
#include "gpu.h"

namespace emulation {
namespace {

constexpr size_t kLine = 64;

struct Traffic {
  std::map<uintptr_t, size_t> lengths;  // by where each buffer ends
  std::unordered_set<uintptr_t> lines;
  int64_t watched = 0;
  // For each simdgroup, the lines of its lanes' first watched loads, of their second, and so on.
  std::map<int, std::vector<std::set<uintptr_t>>> loads;
  std::map<int, size_t> loads_of_thread;
  const int64_t& watched_length = value("watched_length");
};

Traffic& traffic() {
  static auto* const only = new Traffic;  // outlives every buffer
  return *only;
}

void note(uintptr_t address, size_t bytes) {
  constexpr uintptr_t kNearby = 16 << 10;
  if (address - reinterpret_cast<uintptr_t>(&bytes) < kNearby) return;  // on this fiber's stack
  Traffic& all = traffic();
  const auto found = all.lengths.upper_bound(address);
  if (found == all.lengths.end() || address < found->first - found->second) return;
  all.lines.insert(address / kLine);
  all.lines.insert((address + bytes - 1) / kLine);
  if (static_cast<int64_t>(found->second) != all.watched_length) return;
  all.watched += static_cast<int64_t>(bytes);
  auto& loads = all.loads[current_thread() / kLanes];
  const size_t index = all.loads_of_thread[current_thread()]++;
  if (index == loads.size()) loads.emplace_back();
  loads[index].insert(address / kLine);
}

}  // namespace

void meter_buffer(const void* start, size_t length) {
  traffic().lengths[reinterpret_cast<uintptr_t>(start) + length] = length;
}

void forget_buffer(const void* start) {
  traffic().lengths.erase(traffic().lengths.upper_bound(reinterpret_cast<uintptr_t>(start)));
}

void end_threadgroup() {
  Traffic& all = traffic();
  for (const auto& [simd, loads] : all.loads) {
    value("watched_loads") += std::ssize(loads);
    for (const auto& lines : loads) value("watched_lines") += std::ssize(lines);
  }
  all.loads.clear();
  all.loads_of_thread.clear();
}

void end_dispatch() {
  Traffic& all = traffic();
  if (all.lines.empty()) return;
  value("bytes_read") += static_cast<int64_t>(all.lines.size() * kLine);
  value("watched_bytes") += all.watched;
  all.lines = {};
  all.watched = 0;
}

// The sanitizer's instrumentation calls these in place of its own checks.
#define METERED(bytes)                                                  \
  void metered_load##bytes(uintptr_t address) { note(address, bytes); } \
  void metered_store##bytes(uintptr_t /*address*/) {}

extern "C" {
METERED(1)
METERED(2)
METERED(4)
METERED(8)
METERED(16)
void metered_loadN(uintptr_t address, size_t bytes) { note(address, bytes); }
void metered_storeN(uintptr_t /*address*/, size_t /*bytes*/) {}
void* metered_memset(void* to, int byte, size_t bytes) { return std::memset(to, byte, bytes); }
void* metered_memcpy(void* to, const void* from, size_t bytes) {
  note(reinterpret_cast<uintptr_t>(from), bytes);
  return std::memcpy(to, from, bytes);
}
void* metered_memmove(void* to, const void* from, size_t bytes) {
  note(reinterpret_cast<uintptr_t>(from), bytes);
  return std::memmove(to, from, bytes);
}
}

}  // namespace emulation
