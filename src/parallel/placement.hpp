#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <goldshard/comm/group.hpp>
#include <goldshard/nn/parameter.hpp>

namespace goldshard {

/// Every rank's `size`. Collective, but counted as set-up and not as traffic.
[[nodiscard]] std::vector<std::int64_t> sizes_on_ranks(std::int64_t size, const Group& group);

[[nodiscard]] std::int64_t total_of(const std::vector<std::int64_t>& sizes);

/// A shard that does not know its group would be miscounted in the gradient norm.
void require_split(std::string_view layer, const Parameter& parameter, const Group& group);

/// A copy with a gradient of its own, so that ranks can start from one dense layer.
[[nodiscard]] Parameter replica_of(const Parameter& dense);

}  // namespace goldshard
