#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include <goldshard/core/shape.hpp>
#include <goldshard/core/slice.hpp>

namespace goldshard {

/// `axis` as an index into `shape`. Throws an InputError that names `op` if there is no such axis.
[[nodiscard]] int checked_axis(std::string_view op, const Shape& shape, int axis);

/// The shape that both broadcast to. Throws an InputError that names `op` if there is none.
[[nodiscard]] Shape broadcast_shapes(std::string_view op, const Shape& a, const Shape& b);

[[nodiscard]] Shape row_major_strides(const Shape& shape);

/// The coordinates of element number `index`, in row-major order.
[[nodiscard]] Shape coordinates(const Shape& shape, std::int64_t index);

/// A shape seen as [outer, size, inner] around one of its axes.
struct AroundAxis {
  std::int64_t outer;
  std::int64_t size;
  std::int64_t inner;
};
[[nodiscard]] AroundAxis around_axis(const Shape& shape, int axis);

[[nodiscard]] Shape with_size(Shape shape, int axis, std::int64_t size);
[[nodiscard]] Shape without_axis(Shape shape, int axis);

[[nodiscard]] constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) {
  return (a + b - 1) / b;
}

/// Elements that are neighbours both in a local tensor and in the global one.
struct Run {
  std::int64_t local;   // The row-major index of the first element in the local tensor.
  std::int64_t global;  // And in the global tensor.
  std::int64_t size;
};

/// Visits all elements of `slice`, in local order.
void for_each_run(const Slice& slice, const std::function<void(const Run&)>& visit);

}  // namespace goldshard
