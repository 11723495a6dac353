#pragma once

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/comm/group.hpp>

namespace goldshard {

/// `scatter_to_region` for any ranges that tile the axis in rank order.
[[nodiscard]] Variable scatter_range(const Variable& x, const Group& group, int axis, Range range);

}  // namespace goldshard
