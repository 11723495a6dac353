#include "cli/memory_option.hpp"

#include <algorithm>
#include <cmath>
#include <iostream>

#include "cli/launcher.hpp"
#include "cli/terminal.hpp"
#include "core/text.hpp"
#include "io/memory_limit.hpp"

namespace goldshard::cli {

void MemoryOption::declare(Flags& flags) {
  flags.add({"--memory-limit", "GIB",
             "Refuse to run if the estimated peak memory is above this many GiB",
             [this](const std::string& digits) {
               gibibytes_ = parse_real(digits, {0, 1e12});
             },
             "what the system allows"});
}

void MemoryOption::require(double bytes, std::string_view work, std::string_view remedy,
                           double disk) const {
  const std::optional<MemoryLimit> limit =
      gibibytes_ ? MemoryLimit{*gibibytes_ * 0x1p30, "--memory-limit"} : system_memory_limit();

  constexpr double most = 0x1p62;
  const auto shown = [&](double size) { return in_bytes(std::llround(std::min(size, most))); };
  if (!limit || bytes <= limit->bytes) {
    if (std::max(bytes, disk) < 0x1p30 || launched_rank() != 0) return;
    std::cerr << text("goldshard: ", work, " needs about ", shown(bytes), " of memory",
                      disk > 0 ? text(" and ", shown(disk), " of disk") : "", "\n");
    return;
  }
  refuse(work, " needs ", bytes > most ? "over " : "about ", shown(bytes),
         " of memory, but the limit is ", shown(limit->bytes), " (", limit->source, "); ", remedy,
         ", or raise --memory-limit to try anyway");
}

}  // namespace goldshard::cli
