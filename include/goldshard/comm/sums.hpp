#pragma once

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/sum.hpp>

// Sums that travel without being rounded, so that more terms can join them where they arrive. They
// go as exact totals (see `Sum::folded`). A sum stays partial over any groups that cross `group`.

namespace goldshard {

/// Rank r gets the total over `group` of its piece. Of the options, `op` and `algorithm` must have
/// their defaults.
[[nodiscard]] Sum reduce_scatter(const Sum& x, const Group& group,
                                 const ReduceScatterOptions& options = {});

/// Moves pieces as `all_to_all` of a tensor does. `x` must not be partial over `group`.
[[nodiscard]] Sum all_to_all(const Sum& x, const Group& group, const AllToAllOptions& options = {});

/// `x` must not be partial over any group, and rank `to` must call `receive_sum`.
void send(const Sum& x, const Group& group, int to, const TagOptions& options = {});
[[nodiscard]] Sum receive_sum(const Group& group, int from, const TagOptions& options = {});

}  // namespace goldshard
