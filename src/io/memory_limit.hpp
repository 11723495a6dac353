#pragma once

#include <filesystem>
#include <optional>
#include <string>

namespace goldshard {

struct MemoryLimit {
  double bytes;
  /// Who sets it.
  std::string source;
};

/// The tightest of the machine's memory and swap, the limits of this process's control groups, and
/// its ulimit. Nothing if none can be found. `root` is where proc/ and sys/ are.
[[nodiscard]] std::optional<MemoryLimit> system_memory_limit(
    const std::filesystem::path& root = "/");

}  // namespace goldshard
