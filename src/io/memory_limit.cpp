#include "io/memory_limit.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <vector>

namespace goldshard {
namespace {

namespace fs = std::filesystem;
using Limits = std::vector<MemoryLimit>;

constexpr double unlimited = std::numeric_limits<double>::infinity();

struct Machine {
  double memory = 0;
  double swap = 0;
};

// Only Linux has proc/meminfo. Elsewhere swap is not counted.
Machine machine_at(const fs::path& root) {
  Machine machine{static_cast<double>(::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE))};
  std::ifstream info(root / "proc/meminfo");
  std::string key;
  for (double kibibytes = 0; info >> key >> kibibytes;) {
    if (key == "MemTotal:") machine.memory = 1024 * kibibytes;
    if (key == "SwapTotal:") machine.swap = 1024 * kibibytes;
    info.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return machine;
}

// The least limit in `file` of a group and its ancestors, or nothing if none has that file. In a
// container only the innermost group is mounted, as the top one.
std::optional<double> tightest(const fs::path& mount, fs::path group, const char* file) {
  std::optional<double> least;
  for (;; group = group.parent_path()) {
    if (std::ifstream setting(mount / group / file); setting) {
      double bytes = 0;  // "max" is no number, and no limit.
      least = std::min(least.value_or(unlimited), setting >> bytes ? bytes : unlimited);
    }
    if (group.empty()) return least;
  }
}

// Version 2 limits swap by itself, and version 1 its sum with memory. A group that limits memory
// and has no setting for swap is given none.
double group_limit(const fs::path& mount, const fs::path& group, const Machine& machine) {
  const auto read = [&](const char* file) { return tightest(mount, group, file); };
  const double memory = std::min(read("memory.max").value_or(unlimited),
                                 read("memory.limit_in_bytes").value_or(unlimited));
  const std::optional<double> swap = read("memory.swap.max");
  const std::optional<double> both = read("memory.memsw.limit_in_bytes");
  if (!swap && !both) return memory;
  return std::min(
      std::min(memory, machine.memory) + std::min(swap.value_or(unlimited), machine.swap),
      both.value_or(unlimited));
}

// Lines are "0::/path" in version 2. In version 1 they are "4:memory:/path" or
// "4:cpu,memory:/path", and the mount is named after the list, or after each of its controllers.
void add_control_groups(const fs::path& root, const Machine& machine, Limits& limits) {
  std::ifstream list(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  const auto add = [&](const std::string& mount) {
    limits.push_back(
        {group_limit(root / "sys/fs/cgroup" / mount, fs::path(path).relative_path(), machine),
         "this container or control group"});
  };
  while (std::getline(list, id, ':') && std::getline(list, controllers, ':') &&
         std::getline(list, path)) {
    if (controllers.empty()) add("");
    if (("," + controllers + ",").find(",memory,") == std::string::npos) continue;
    add(controllers);
    add("memory");
  }
}

void add_ulimits(Limits& limits) {
  for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
    rlimit limit = {};
    if (::getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      limits.push_back({static_cast<double>(limit.rlim_cur), "this process's ulimit"});
    }
  }
}

}  // namespace

std::optional<MemoryLimit> system_memory_limit(const fs::path& root) {
  const Machine machine = machine_at(root);
  Limits limits;
  if (machine.memory > 0) {
    limits.push_back({machine.memory + machine.swap, "this machine's memory and swap"});
  }
  add_control_groups(root, machine, limits);
  add_ulimits(limits);
  if (limits.empty()) return std::nullopt;
  return *std::min_element(limits.begin(), limits.end(),
                           [](const auto& a, const auto& b) { return a.bytes < b.bytes; });
}

}  // namespace goldshard
