#pragma once

#include <map>
#include <string>
#include <vector>

#include <goldshard/optim/optimizer.hpp>

// Loading an optimizer's state.
namespace goldshard {

/// Throws InputError unless `given` has the names, slices, shapes and dtypes of `needed`.
void require_same_outline(const OptimizerState& given, const OptimizerState& needed);

/// The parts of `saved`, the states of any ranks, that `needed` has the slices of.
[[nodiscard]] OptimizerState resharded(const std::vector<OptimizerState>& saved,
                                       const OptimizerState& needed);

/// The step count of each parameter that any rank of `groups` has in its `state`, by the
/// fingerprint of its name. Collective.
[[nodiscard]] std::map<std::int64_t, std::int64_t> gather_steps(
    const OptimizerState& state, const std::vector<GroupRef>& groups);

}  // namespace goldshard
