#include "base/numa.h"

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <fstream>
#include <string>

#include "base/limits.h"
#endif

namespace kapitsa {

#ifdef __linux__
namespace {

constexpr int kMostNodes = 1024;
constexpr int kPreferredNode = 1;  // MPOL_PREFERRED: a full node spills over into another

// The numbers below `limit` in a file such as "0-3,8".
std::vector<int> read_number_list(const std::filesystem::path& path, int limit) {
  std::vector<int> numbers;
  std::ifstream file(path);
  for (int first = 0; file >> first;) {
    int last = first;
    if (file.get() == '-') (file >> last).ignore();
    for (; first <= last && first < limit; ++first) numbers.push_back(first);
  }
  return numbers;
}

}  // namespace

std::vector<NumaNode> numa_nodes_for(int threads, const std::filesystem::path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  const std::filesystem::path folder = root / "sys/devices/system/node";
  std::vector<NumaNode> nodes;
  for (const int id : read_number_list(folder / "has_memory", kMostNodes)) {
    std::vector<int> cpus =
        read_number_list(folder / ("node" + std::to_string(id)) / "cpulist", CPU_SETSIZE);
    std::erase_if(cpus, [&](int cpu) { return !CPU_ISSET(cpu, &allowed); });
    if (!cpus.empty()) nodes.push_back({id, cpus});
  }
  const auto count = static_cast<int>(nodes.size());
  const bool even = std::ranges::all_of(nodes, [&](const NumaNode& node) {
    return static_cast<int>(node.cpus.size()) * count == CPU_COUNT(&allowed);
  });
  if (count < 2 || !even || threads * count <= physical_cores(root)) return {};
  return nodes;
}

void run_this_thread_on(const NumaNode& node) {
  cpu_set_t cpus = {};
  for (const int cpu : node.cpus) CPU_SET(cpu, &cpus);
  sched_setaffinity(0, sizeof cpus, &cpus);
}

void place_pages_on(const NumaNode& node, std::span<std::byte> pages) {
  constexpr int kBits = sizeof(unsigned long) * CHAR_BIT;
  std::array<unsigned long, kMostNodes / kBits> mask = {};
  mask.at(node.id / kBits) = 1UL << (node.id % kBits);
  ::syscall(SYS_mbind, pages.data(), pages.size(), long{kPreferredNode}, mask.data(),
            long{kMostNodes}, 0L);
}

#else

std::vector<NumaNode> numa_nodes_for(int /*threads*/, const std::filesystem::path& /*root*/) {
  return {};
}
void run_this_thread_on(const NumaNode& /*node*/) {}
void place_pages_on(const NumaNode& /*node*/, std::span<std::byte> /*pages*/) {}

#endif

}  // namespace kapitsa
