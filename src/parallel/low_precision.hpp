#pragma once

#include <optional>

#include <goldshard/nn/layers.hpp>
#include <goldshard/parallel/linear_format.hpp>

#include "autodiff/linear.hpp"

namespace goldshard {

/// The format of one operand.
[[nodiscard]] BlockFormat block_format(LinearFormat format, LinearOperand operand);

/// The terms of a layer whose weight's `split_axis` is shared out over `group`. With a `precision`,
/// its products and gradients are collective.
[[nodiscard]] LinearTerms terms_of(const Linear& local, const Variable& x, const Group& group,
                                   int split_axis, const std::optional<LowPrecision>& precision);

}  // namespace goldshard
