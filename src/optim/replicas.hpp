#pragma once

#include <map>
#include <string>
#include <string_view>

#include <goldshard/optim/optimizer.hpp>

namespace goldshard {

/// Throws InputError if a parameter that all ranks of `group` hold is about to take a different
/// update on each, as when `summed_over` or a `copy_to_region` is missing. Collective.
void require_equal_replicas(std::string_view who, const Parameters& parameters,
                            const std::map<std::string, Shard>& gradients, const GroupRef& group);

}  // namespace goldshard
