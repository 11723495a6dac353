#pragma once

#include <string_view>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {

/// Both operands of `op` as tensors of one dtype and one shape.
[[nodiscard]] inline std::pair<Tensor, Tensor> aligned(std::string_view op, Operand a, Operand b) {
  const Tensor x = a.beside(b);
  const Tensor y = b.beside(a);
  if (x.dtype() != y.dtype()) {
    refuse(op, ": ", describe(x), " and ", describe(y), " differ in dtype; cast one of them");
  }
  const Shape shape = broadcast_shapes(op, x.shape(), y.shape());
  return {broadcast_to(x, shape), broadcast_to(y, shape)};
}

}  // namespace goldshard
