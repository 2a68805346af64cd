#pragma once

#include <filesystem>

namespace kapitsa::cpu {

// How many threads can run at full speed: the physical cores in this process's affinity mask (on a
// Mac, the performance cores), capped by its cgroup CPU quota, rounded down. Threads beyond the
// quota would spin it away and then all be stopped together.
//
// `root` is where /proc and /sys are found.
int usable_cores(const std::filesystem::path& root = "/");

}  // namespace kapitsa::cpu
