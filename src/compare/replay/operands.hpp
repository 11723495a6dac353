#pragma once

#include "autodiff/linear.hpp"
#include "compare/replay/parts.hpp"

namespace goldshard::replay {

/// What `layer` multiplies in the place of `value`, in a product that sums over its axis `summed`,
/// -1 or -2. Without a linear format, that is `value` itself.
[[nodiscard]] NodeId operand_of(Step& step, const graph::Call& layer, NodeId value,
                                LinearOperand operand, int summed);

}  // namespace goldshard::replay
