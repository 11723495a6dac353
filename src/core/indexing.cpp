#include "core/indexing.hpp"

#include "core/text.hpp"

namespace goldshard {

int checked_axis(std::string_view op, const Shape& shape, int axis) {
  const int ndim = static_cast<int>(shape.size());
  if (axis < -ndim || axis >= ndim) refuse(op, ": shape ", shape, " has no axis ", axis);
  return axis < 0 ? axis + ndim : axis;
}

Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (std::size_t i = 0; i < shorter.size(); ++i) {
    std::int64_t& size = result[result.size() - shorter.size() + i];
    if (size == 1) size = shorter[i];
    if (shorter[i] != size && shorter[i] != 1) {
      refuse(op, ": shapes ", a, " and ", b, " do not broadcast");
    }
  }
  return result;
}

Shape row_major_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t i = shape.size(); i > 1; --i) strides[i - 2] = strides[i - 1] * shape[i - 1];
  return strides;
}

Shape coordinates(const Shape& shape, std::int64_t index) {
  Shape result(shape.size());
  for (std::size_t i = shape.size(); i-- > 0;) {
    result[i] = index % shape[i];
    index /= shape[i];
  }
  return result;
}

AroundAxis around_axis(const Shape& shape, int axis) {
  AroundAxis parts{.outer = 1, .size = shape[axis], .inner = 1};
  for (int i = 0; i < axis; ++i) parts.outer *= shape[i];
  for (int i = axis + 1; i < std::ssize(shape); ++i) parts.inner *= shape[i];
  return parts;
}

Shape with_size(Shape shape, int axis, std::int64_t size) {
  shape[checked_axis("with_size", shape, axis)] = size;
  return shape;
}

Shape without_axis(Shape shape, int axis) {
  shape.erase(shape.begin() + checked_axis("without_axis", shape, axis));
  return shape;
}

void for_each_run(const Slice& slice, const std::function<void(const Run&)>& visit) {
  const Shape& shape = slice.global_shape();
  if (numel(slice.local_shape()) == 0) return;
  // Trailing axes that are held whole only make the runs longer.
  int last = static_cast<int>(shape.size()) - 1;
  while (last >= 0 && slice.ranges(last) == std::vector{Range{0, shape[last]}}) --last;
  if (last < 0) return visit({.local = 0, .global = 0, .size = numel(shape)});

  const Shape strides = row_major_strides(shape);
  std::int64_t local = 0;
  const auto walk = [&](const auto& self, int axis, std::int64_t base) -> void {
    for (const Range range : slice.ranges(axis)) {
      if (axis == last) {
        visit({local, base + range.begin * strides[axis], range.size() * strides[axis]});
        local += range.size() * strides[axis];
        continue;
      }
      for (auto i = range.begin; i < range.end; ++i) self(self, axis + 1, base + i * strides[axis]);
    }
  };
  walk(walk, 0, 0);
}

}  // namespace goldshard
