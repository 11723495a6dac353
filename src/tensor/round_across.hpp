#pragma once

#include <vector>

#include <goldshard/tensor/sum.hpp>

#include "tensor/reducer.hpp"
#include "tensor/term.hpp"

namespace goldshard {

/// Rounds a sum of shape `call.shape` whose terms lie on the ranks of several crossing `groups`.
/// A reduce-scatter is over the first group, and along the first axis or the last.
[[nodiscard]] Tensor round_across(Terms terms, const std::vector<GroupRef>& groups,
                                  const SumCall& call, const RoundOptions& options);

}  // namespace goldshard
