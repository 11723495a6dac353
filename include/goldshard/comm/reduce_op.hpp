#pragma once

#include <string>

namespace goldshard {

/// How the ranks' elements are combined. `min` and `max` propagate NaN and put -0 below +0. `prod`
/// multiplies in rank order. Integers wrap, and their `avg` truncates the wrapped sum's quotient.
/// On booleans `sum` and `max` mean "any", `prod` and `min` mean "all", and `avg` is an error.
enum class ReduceOp { sum, avg, min, max, prod };

[[nodiscard]] std::string to_string(ReduceOp op);

}  // namespace goldshard
