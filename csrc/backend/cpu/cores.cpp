#include "backend/cpu/cores.h"

#ifdef __linux__
#include <sched.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

#include <algorithm>
#include <fstream>
#include <limits>
#include <set>
#include <string>
#include <thread>

namespace kapitsa::cpu {
namespace {

namespace fs = std::filesystem;

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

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
  int cores = 0;
  size_t size = sizeof cores;
  if (sysctlbyname("hw.perflevel0.physicalcpu", &cores, &size, nullptr, 0) == 0) return cores;
#endif
  return static_cast<int>(std::thread::hardware_concurrency());
}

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

// A limit on any ancestor binds too. In a container the mount may be the group itself.
double tightest_quota(fs::path mount, const fs::path& group) {
  double tightest = quota_of(mount);
  for (const fs::path& part : group.relative_path()) {
    mount /= part;
    tightest = std::min(tightest, quota_of(mount));
  }
  return tightest;
}

double cgroup_quota(const fs::path& root) {
  const fs::path mounts = root / "sys/fs/cgroup";
  double tightest = std::min(quota_of(mounts), quota_of(mounts / "cpu"));
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string id, controllers, group; std::getline(groups, id, ':') &&
                                           std::getline(groups, controllers, ':') &&
                                           std::getline(groups, group);) {
    if (controllers.empty()) {
      tightest = std::min(tightest, tightest_quota(mounts, group));
    } else if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      tightest = std::min({tightest, tightest_quota(mounts / controllers, group),
                           tightest_quota(mounts / "cpu", group)});
    }
  }
  return tightest;
}

}  // namespace

int usable_cores(const fs::path& root) {
  return std::max(1, static_cast<int>(std::min<double>(physical_cores(root), cgroup_quota(root))));
}

}  // namespace kapitsa::cpu
