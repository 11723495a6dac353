#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "optim/share.hpp"

namespace goldshard {

/// What the data-parallel ranks bring to a step.
struct RollCall {
  /// For each share, whether any rank that counts has a gradient for it.
  std::vector<bool> present;
  std::int64_t total_weight = 0;
};

/// Collective, and precedes all tensor traffic, so that every rank throws or none does.
[[nodiscard]] RollCall call_roll(std::string_view who, const std::vector<Share>& shares,
                                 const Group& data, std::optional<std::int64_t> local_weight,
                                 MissingGradient policy);

}  // namespace goldshard
