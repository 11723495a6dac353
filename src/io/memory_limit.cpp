#include "io/memory_limit.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <vector>

namespace goldshard {
namespace {

namespace fs = std::filesystem;
using Limits = std::vector<MemoryLimit>;

void add_machine(const fs::path& root, Limits& limits) {
  std::ifstream info(root / "proc/meminfo");
  double total = 0;
  std::string key;
  for (double kibibytes = 0; info >> key >> kibibytes;) {
    if (key == "MemTotal:" || key == "SwapTotal:") total += 1024 * kibibytes;
    info.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  if (total > 0) limits.push_back({total, "this machine's memory and swap"});
}

// A group's ancestors bind it too. In a container only the innermost is mounted, as the top one.
void add_group(const fs::path& mount, fs::path group, const char* file, Limits& limits) {
  for (;; group = group.parent_path()) {
    double bytes = 0;  // "max" is no number, and no limit.
    if (std::ifstream(mount / group / file) >> bytes) {
      limits.push_back({bytes, "this container or control group"});
    }
    if (group.empty()) return;
  }
}

// Lines are "0::/path" in version 2, and "4:memory:/path" in version 1.
void add_control_groups(const fs::path& root, Limits& limits) {
  std::ifstream list(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(list, id, ':') && std::getline(list, controllers, ':') &&
         std::getline(list, path)) {
    const fs::path group = fs::path(path).relative_path();
    if (controllers.empty()) add_group(root / "sys/fs/cgroup", group, "memory.max", limits);
    if (controllers == "memory") {
      add_group(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes", limits);
    }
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
  Limits limits;
  add_machine(root, limits);
  add_control_groups(root, limits);
  add_ulimits(limits);
  if (limits.empty()) return std::nullopt;
  return *std::min_element(limits.begin(), limits.end(),
                           [](const auto& a, const auto& b) { return a.bytes < b.bytes; });
}

}  // namespace goldshard
