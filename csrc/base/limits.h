// What the machine, and the container if there is one, let this process use.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace kapitsa {

// The physical cores in this process's affinity mask; on a Mac, all but the efficiency cores.
// `root` is where /proc and /sys are found.
int physical_cores(const std::filesystem::path& root = "/");

// How many threads can run at full speed: those cores, capped by the cgroup CPU quota, rounded
// down. Threads beyond the quota would spin it away and then all be stopped together.
int usable_cores(const std::filesystem::path& root = "/");

// The machine's memory in bytes, or less if a cgroup or a resource limit says so.
int64_t usable_memory(const std::filesystem::path& root = "/");

// Refuses weights that cannot fit, before the system kills the process for trying.
void check_fits(const std::string& name, int64_t weight_bytes, int64_t memory);

std::string format_size(int64_t bytes);  // such as "1.50 GB"

}  // namespace kapitsa
