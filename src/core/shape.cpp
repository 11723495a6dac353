#include <goldshard/core/shape.hpp>

#include <algorithm>
#include <numeric>
#include <ostream>

#include "core/text.hpp"

namespace goldshard {

std::int64_t numel(const Shape& shape) {
  // Sizes of zero are left out of the test, so that the strides of an empty tensor fit too.
  constexpr std::int64_t limit = (std::int64_t{1} << 60) - 1;
  std::int64_t count = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    if (size < 0) refuse("shape ", shape, " has a negative size");
    empty = empty || size == 0;
    if (__builtin_mul_overflow(count, std::max<std::int64_t>(size, 1), &count) || count > limit) {
      refuse("shape ", shape, " has too many elements");
    }
  }
  return empty ? 0 : count;
}

std::string to_string(const Shape& shape) {
  return text("[", listed(shape, {}, shape.size()), "]");
}

std::string to_string(Range range) {
  return text("[", range.begin, ", ", range.end, ")");
}

std::ostream& operator<<(std::ostream& out, Range range) {
  return out << to_string(range);
}

std::vector<std::int64_t> balanced_sizes(std::int64_t size, int parts) {
  if (size < 0 || parts < 1) refuse("cannot cut a size of ", size, " into ", parts, " parts");
  std::vector<std::int64_t> sizes(parts, size / parts);
  std::fill_n(sizes.begin(), size % parts, size / parts + 1);
  return sizes;
}

Range balanced_range(std::int64_t size, int parts, int index) {
  if (size < 0 || index < 0 || index >= parts)
    refuse("cannot cut a size of ", size, " into ", parts, " parts and take piece ", index);
  const auto start = [&](std::int64_t i) { return i * (size / parts) + std::min(i, size % parts); };
  return {start(index), start(index + 1)};
}

Range range_of(const std::vector<std::int64_t>& sizes, int index) {
  if (index < 0 || index >= std::ssize(sizes)) refuse("sizes ", sizes, " have no piece ", index);
  const std::int64_t begin = std::accumulate(sizes.begin(), sizes.begin() + index, std::int64_t{0});
  return {begin, begin + sizes[index]};
}

}  // namespace goldshard
