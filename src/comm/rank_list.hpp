#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace goldshard {

/// "rank 0", "ranks 1 and 2", "ranks 0, 2 and 4 to 9". Inline, since the plug-ins use it too.
[[nodiscard]] inline std::string rank_list(const std::vector<int>& ranks) {
  std::vector<std::string> items;
  for (std::size_t first = 0; first < ranks.size(); ++first) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    items.push_back(std::to_string(ranks[first]));
    if (last - first < 3) continue;
    items.back() += " to " + std::to_string(ranks[last]);
    first = last;
  }
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (i > 0) out += i + 1 == items.size() ? " and " : ", ";
    out += items[i];
  }
  return out;
}

}  // namespace goldshard
