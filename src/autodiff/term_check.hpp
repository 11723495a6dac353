#pragma once

#include <cstdint>
#include <optional>

#include "autodiff/node.hpp"
#include "autodiff/region_check.hpp"

// What the tape cannot show of a gradient's terms, and the ranks learn by comparing hashes.
namespace goldshard {

/// Gives the inputs of `node` the `uses` that their terms come from. `dy` is its rounded gradient.
void pass_on_uses(Node& node, const PossibleRepeats& possible_repeats,
                  const std::optional<Tensor>& dy);

/// Throws InputError unless the `terms` that count once, on the first rank of `group`, are the same
/// on all its ranks, and those that add come from different work. A rank other than the first may
/// lack the former. `value` is a hash that the ranks must agree on. Collective.
void require_common_terms(const Node& node, const Sum& terms, const GroupRef& group,
                          std::int64_t value = 0);

/// Throws InputError if `node` leaves a region, and the ranks have different gradients for its
/// result that nothing adds up. `kept` is what it has passed on to its first input. Collective.
void check_exit(const Node& node, const Sum& terms, const std::optional<Tensor>& dy,
                const Sum& kept);

/// Throws InputError if `input` has met shards without a copy, and all ranks hold the same values,
/// so that it is no shard itself. Collective over the groups of those shards.
void require_shard_if_local(const Node& input);

}  // namespace goldshard
