#pragma once

#include <vector>

#include <goldshard/tensor/sum.hpp>

// The gradient of an operand that was broadcast is a sum over its repetitions.
namespace goldshard {

/// The axes of `full` along which a tensor of shape `operand` is repeated.
[[nodiscard]] inline std::vector<int> broadcast_axes(const Shape& full, const Shape& operand) {
  const int added = static_cast<int>(full.size() - operand.size());
  std::vector<int> axes;
  for (int axis = 0; axis < std::ssize(full); ++axis) {
    if (axis < added || operand[axis - added] != full[axis]) axes.push_back(axis);
  }
  return axes;
}

[[nodiscard]] inline Sum sum_to(const Shape& operand, const Tensor& dy) {
  return Sum::over(dy, broadcast_axes(dy.shape(), operand)).reshape(operand);
}

[[nodiscard]] inline Sum sum_to(const Shape& operand, const Tensor& dy, const Tensor& factor) {
  return Sum::product(dy, factor, broadcast_axes(dy.shape(), operand)).reshape(operand);
}

}  // namespace goldshard
