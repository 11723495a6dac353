#pragma once

#include <map>
#include <string>
#include <string_view>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// Throws InputError unless each parameter that is not split over `group` has the same values and
/// the same gradient on all its ranks. Collective.
void require_equal_replicas(std::string_view who, const Parameters& parameters,
                            const std::map<std::string, Shard>& gradients, const GroupRef& group);

/// A line for `agree`, on the weights that have their replicas in `group`.
[[nodiscard]] std::string describe_replicas(const Parameters& parameters,
                                            const ParallelGroups& groups, const Group& group);

}  // namespace goldshard
