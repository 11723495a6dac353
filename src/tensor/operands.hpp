#pragma once

#include <string_view>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "tensor/widening.hpp"

namespace goldshard {

struct detail::Operands {
  /// `x` as a tensor; a number takes the dtype of `other`.
  [[nodiscard]] static Tensor beside(TensorOrNumber x, TensorOrNumber other);
};

/// Both operands of `op` as tensors of one dtype and one shape.
[[nodiscard]] inline std::pair<Tensor, Tensor> aligned(std::string_view op, TensorOrNumber a,
                                                       TensorOrNumber b) {
  const Tensor x = detail::Operands::beside(a, b);
  const Tensor y = detail::Operands::beside(b, a);
  require_same_dtype(op, x, y);
  const Shape shape = broadcast_shapes(op, x.shape(), y.shape());
  return {broadcast_to(x, shape), broadcast_to(y, shape)};
}

}  // namespace goldshard
