#pragma once

#include <goldshard/comm/collectives.hpp>

namespace goldshard {

/// `gather_tensor` along the first axis, with two messages for each rank and not one for each pair.
/// The ranks hold `rows` indices each.
[[nodiscard]] Tensor gather_through_first(const Tensor& x, const std::vector<std::int64_t>& rows,
                                          const Group& group, const TagOptions& options);

}  // namespace goldshard
