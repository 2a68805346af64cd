// Machines whose memory comes in several nodes, each of them nearest to some of the cores.
#pragma once

#include <cstddef>
#include <filesystem>
#include <span>
#include <vector>

namespace kapitsa {

struct NumaNode {
  int id = 0;
  std::vector<int> cpus = {};  // those that this process may use
};

// The nodes to spread so many threads over, evenly. There are none if one node has enough cores, or
// if the process may use more of one node than of another: the system then places things itself.
//
// `root` is where /sys is found.
std::vector<NumaNode> numa_nodes_for(int threads, const std::filesystem::path& root = "/");

// These two are only hints, so a refusal is no error. The pages must not have been touched yet.
void run_this_thread_on(const NumaNode& node);
void place_pages_on(const NumaNode& node, std::span<std::byte> pages);

}  // namespace kapitsa
