#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/text.hpp"
#include "judge/departure.hpp"

namespace goldshard {

/// "0.5%", or "2e-06" below a hundredth of a percent.
[[nodiscard]] inline std::string as_share(double share) {
  return share >= 1e-4 && share < 10 ? brief(100 * share, share < 1 ? 2 : 3) + "%"
                                     : brief(share, 2);
}

/// A sentence about the resolution of tensors that passed.
[[nodiscard]] inline std::string what_a_pass_shows(const std::vector<Departure>& departures) {
  std::vector<double> shown;
  std::size_t blind = 0;
  for (const Departure& each : departures) {
    if (each.shows_nothing()) {
      ++blind;
    } else {
      shown.push_back(each.resolution);
    }
  }
  if (shown.empty()) return "But nothing was shown: zeros would pass too.";
  std::sort(shown.begin(), shown.end());
  const std::string usual = as_share(shown[shown.size() / 2]);
  const std::string worst = as_share(shown.back());
  return text(shown.back() == 0 ? "Any error would fail" : text("The resolution is ", usual),
              usual == worst ? "" : text(" in the median and ", worst, " at worst"),
              blind == 0 ? "." : text(", but nothing was shown about ", blind, " of them."));
}

}  // namespace goldshard
