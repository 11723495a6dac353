#pragma once

#include <goldshard/comm/group.hpp>
#include <goldshard/nn/parameter.hpp>

namespace goldshard {

/// `rms_norm` over a last axis that is split. `x` has this rank's features, and `weight` is the
/// shard of the same ones. Collective, in backward too.
[[nodiscard]] Variable sharded_rms_norm(const Variable& x, const Parameter& weight,
                                        const Group& group, double eps = 1e-6);

}  // namespace goldshard
