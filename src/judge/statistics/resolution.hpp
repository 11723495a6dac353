#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "core/text.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard {

/// "0.5%", or "2e-06" below a hundredth of a percent.
[[nodiscard]] inline std::string as_share(double share) {
  return share >= 1e-4 && share < 10 ? brief(100 * share, share < 1 ? 2 : 3) + "%"
                                     : brief(share, 2);
}

/// The last line of a report that found no fault, but has these gaps.
[[nodiscard]] inline std::string inconclusive_line(const std::vector<std::string>& gaps) {
  std::string out = "INCONCLUSIVE: no fault was found.";
  for (const std::string& gap : gaps) out += " " + gap;
  return out;
}

/// Whether a wrong result could have failed in any of these tensors.
[[nodiscard]] inline bool shows_something(const std::vector<Mismatch>& mismatches) {
  return std::any_of(mismatches.begin(), mismatches.end(),
                     [](const Mismatch& each) { return !each.shows_nothing(); });
}

/// A sentence about the resolution of tensors that passed, and that show something.
[[nodiscard]] inline std::string what_a_pass_shows(const std::vector<Mismatch>& mismatches) {
  std::vector<double> shown;
  for (const Mismatch& each : mismatches) {
    if (!each.shows_nothing()) shown.push_back(each.resolution);
  }
  const std::size_t zero = mismatches.size() - shown.size();
  std::sort(shown.begin(), shown.end());
  const std::string usual = as_share(shown[shown.size() / 2]);
  const std::string worst = as_share(shown.back());
  return text(shown.back() == 0 ? "Any error would fail" : text("The resolution is ", usual),
              usual == worst ? "" : text(" in the median and ", worst, " at worst"),
              zero == 0 ? "." : text(", apart from ", zero, " whose true values are zero."));
}

}  // namespace goldshard
