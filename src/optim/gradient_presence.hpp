#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// What all the ranks together bring to a step.
struct GradientPresence {
  /// For each parameter, whether any rank that counts has a gradient for any part of it.
  std::vector<bool> present;
  std::int64_t total_weight = 0;
};

/// Whether it is `split_over` or `summed_over` the group.
[[nodiscard]] bool lies_on(const Parameter& parameter, const GroupRef& group);

/// Whether this rank's terms for `parameter` count. Without samples they do not, unless it holds
/// a shard that the other data-parallel ranks' samples pass through.
[[nodiscard]] bool counts_here(const Parameter& parameter, const ParallelGroups& groups,
                               std::optional<std::int64_t> local_weight);

/// Collective over `groups` and those of the parameters. It precedes all tensor traffic, so that
/// every rank of a group throws or none does.
[[nodiscard]] GradientPresence find_gradients(std::string_view who, const Parameters& parameters,
                                              const ParallelGroups& groups,
                                              std::optional<std::int64_t> local_weight,
                                              MissingGradient policy);

}  // namespace goldshard
