#pragma once

#include <memory>
#include <vector>

#include <goldshard/optim/optimizer.hpp>

#include "optim/share.hpp"

namespace goldshard {

/// The shares of distinct parameters at ZeRO's `stage`, from 1 to 3.
[[nodiscard]] std::vector<std::unique_ptr<Share>> zero_shares(const Parameters& parameters,
                                                              const ParallelGroups& groups,
                                                              const OptimizerOptions& options,
                                                              int stage);

/// Leaves this rank only its rows of a weight, as stage 3 does. It takes no collective, so a model
/// can be loaded without ever being whole.
void share_out(const Parameter& parameter, const Group& replicas);

}  // namespace goldshard
