#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

namespace goldshard {

/// Sizes, outermost first. A scalar has none. A negative axis counts from the end.
using Shape = std::vector<std::int64_t>;

/// The number of elements. Throws InputError on a negative size or a count above 2^60.
[[nodiscard]] std::int64_t numel(const Shape& shape);

/// "[2, 3]".
[[nodiscard]] std::string to_string(const Shape& shape);

/// The indices from `begin` up to, but not including, `end`.
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t size() const { return end - begin; }
  [[nodiscard]] bool contains(std::int64_t index) const { return begin <= index && index < end; }
  friend bool operator==(const Range&, const Range&) = default;
};

/// "[2, 5)".
[[nodiscard]] std::string to_string(Range range);
std::ostream& operator<<(std::ostream& out, Range range);

/// Cuts `size` into `parts` sizes that differ by at most one. The first parts take one more.
[[nodiscard]] std::vector<std::int64_t> balanced_sizes(std::int64_t size, int parts);

/// Where piece `index` of those lies: a rank's share of an axis.
[[nodiscard]] Range balanced_range(std::int64_t size, int parts, int index);

/// Where piece `index` lies when pieces of these sizes are laid end to end.
[[nodiscard]] Range range_of(const std::vector<std::int64_t>& sizes, int index);

}  // namespace goldshard
