#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

#include "core/text.hpp"

namespace goldshard {

/// How `axis` of `x` is cut over `ranks`: as `sizes` says, or evenly if that is empty. Throws an
/// InputError that names `op` if it cannot be.
[[nodiscard]] inline std::vector<std::int64_t> piece_sizes(std::string_view op, const Tensor& x,
                                                           int axis, int ranks,
                                                           const std::vector<std::int64_t>& sizes) {
  const std::int64_t length = x.size(axis);
  if (sizes.empty()) {
    if (length % ranks == 0) return balanced_sizes(length, ranks);
    refuse(op, ": cannot split axis ", axis, " of ", describe(x), " evenly over ", ranks,
           " ranks; pass sizes, such as ", balanced_sizes(length, ranks));
  }
  std::int64_t left = length;
  const bool fit = std::all_of(sizes.begin(), sizes.end(),
                               [&](std::int64_t size) { return size >= 0 && (left -= size) >= 0; });
  if (!fit || left != 0 || std::ssize(sizes) != ranks) {
    refuse(op, ": sizes ", sizes, " do not cut axis ", axis, " of ", describe(x), " into ", ranks,
           " pieces; give one size for each rank, adding up to ", length);
  }
  return sizes;
}

}  // namespace goldshard
