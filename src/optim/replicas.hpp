#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// Throws InputError if a parameter that all ranks of `group` hold is about to take a different
/// update on each, as when `summed_over` or a `copy_to_region` is missing. `used` names those that
/// this rank's backward passes have reached. Collective.
void require_equal_replicas(std::string_view who, const Parameters& parameters,
                            const std::map<std::string, Shard>& gradients,
                            const std::set<std::string>& used, const GroupRef& group);

}  // namespace goldshard
