#pragma once

#include <memory>
#include <vector>

#include "optim/share.hpp"

namespace goldshard {

/// ZeRO-1's shares of distinct parameters.
[[nodiscard]] std::vector<std::unique_ptr<Share>> zero_shares(const Parameters& parameters,
                                                              const Group& data,
                                                              const OptimizerOptions& options);

}  // namespace goldshard
