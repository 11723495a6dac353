#pragma once

#include <optional>

#include <goldshard/nn/layers.hpp>
#include <goldshard/parallel/linear_format.hpp>

#include "autodiff/linear.hpp"
#include "autodiff/record.hpp"

namespace goldshard {

/// The format of one operand.
[[nodiscard]] BlockFormat block_format(LinearFormat format, LinearOperand operand);

/// The terms of a layer whose weight's `split_axis` is shared out over `group`. With a `precision`,
/// its products and gradients are collective.
[[nodiscard]] LinearTerms terms_of(const Linear& local, const Variable& x, const Group& group,
                                   int split_axis, const std::optional<LowPrecision>& precision);

/// For the op that is made of those terms.
[[nodiscard]] inline Indexing indexing_of(const std::optional<LowPrecision>& precision) {
  return {.needs_all_positions = precision && !precision->context};
}

}  // namespace goldshard
