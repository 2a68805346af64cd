#include "base/limits.h"

#include <sys/resource.h>
#include <unistd.h>

#ifdef __linux__
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <array>
#include <fstream>
#include <iomanip>
#include <limits>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/check.h"

namespace kapitsa {
namespace {

namespace fs = std::filesystem;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// No limit reads "max" in cgroup v2 and -1 in v1.
double quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

// The folders of this process's cgroups for one controller, in v1 and v2, and of their ancestors,
// whose limits bind too. In a container the mount may be the group itself.
std::vector<fs::path> cgroups(const fs::path& root, const std::string& controller) {
  const fs::path mounts = root / "sys/fs/cgroup";
  std::vector<fs::path> folders = {mounts, mounts / controller};
  const auto descend = [&](fs::path folder, const fs::path& group) {
    folders.push_back(folder);
    for (const fs::path& part : group.relative_path()) folders.push_back(folder /= part);
  };
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty()) {
      descend(mounts, group);
    } else if (("," + controllers + ",").find("," + controller + ",") != std::string::npos) {
      descend(mounts / controllers, group);
      descend(mounts / controller, group);
    }
  }
  return folders;
}

}  // namespace

int physical_cores([[maybe_unused]] const fs::path& root) {
#ifdef __linux__
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    std::set<std::string> cores;  // each named by the hardware threads that share it
    for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (!CPU_ISSET(cpu, &allowed)) continue;
      std::string name = "cpu" + std::to_string(cpu);
      std::ifstream(root / "sys/devices/system/cpu" / name / "topology/thread_siblings_list") >>
          name;
      cores.insert(name);
    }
    return static_cast<int>(cores.size());
  }
#elif defined(__APPLE__)
  // Levels come fastest first. Some chips have a second one that is not for efficiency.
  int cores = 0;
  for (int level = 0;; ++level) {
    const std::string prefix = "hw.perflevel" + std::to_string(level);
    int own = 0;
    size_t size = sizeof own;
    if (sysctlbyname((prefix + ".physicalcpu").c_str(), &own, &size, nullptr, 0) != 0) break;
    std::array<char, 64> name = {};
    size = name.size() - 1;
    const bool named =
        sysctlbyname((prefix + ".name").c_str(), name.data(), &size, nullptr, 0) == 0;
    if (level == 0 || (named && std::string(name.data()) != "Efficiency")) cores += own;
  }
  if (cores > 0) return cores;
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

int usable_cores(const fs::path& root) {
  double cores = physical_cores(root);
  for (const fs::path& group : cgroups(root, "cpu")) cores = std::min(cores, quota_of(group));
  return std::max(1, static_cast<int>(cores));
}

int64_t usable_memory(const fs::path& root) {
  auto bytes = static_cast<uint64_t>(::sysconf(_SC_PHYS_PAGES)) * ::sysconf(_SC_PAGESIZE);
  if (rlimit address_space = {}; ::getrlimit(RLIMIT_AS, &address_space) == 0) {
    bytes = std::min<uint64_t>(bytes, address_space.rlim_cur);
  }
  for (const fs::path& group : cgroups(root, "memory")) {
    for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
      if (uint64_t limit = 0; std::ifstream(group / name) >> limit) bytes = std::min(bytes, limit);
    }
  }
  return static_cast<int64_t>(bytes);
}

void check_fits(const std::string& name, int64_t weight_bytes, int64_t memory) {
  require(weight_bytes <= memory, name, " is too large: its weights take ",
          format_size(weight_bytes), ", and this machine allows ", format_size(memory),
          " of memory; use fewer bits or a smaller model");
}

std::string format_size(int64_t bytes) {
  std::ostringstream text;
  text << std::fixed << std::setprecision(2);
  for (const auto& [unit, size] : {std::pair(" GB", 1e9), {" MB", 1e6}, {" kB", 1e3}}) {
    if (static_cast<double>(bytes) < size) continue;
    text << static_cast<double>(bytes) / size << unit;
    return text.str();
  }
  return std::to_string(bytes) + " B";
}

}  // namespace kapitsa
