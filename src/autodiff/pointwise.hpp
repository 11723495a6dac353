#pragma once

#include <string>
#include <utility>

#include <goldshard/autodiff/variable.hpp>

#include "autodiff/record.hpp"
#include "tensor/widening.hpp"

namespace goldshard {

/// Records an elementwise function of `x` with the value `y`, which narrows to the dtype of `x`.
/// In backward, `slope` gets the widened `x`, and dx is the one term dy · slope.
template <class Slope>
[[nodiscard]] Variable pointwise(const char* name, const Variable& x, const Tensor& y,
                                 Slope slope) {
  return record(OpKind::local, name, cast(y, x.dtype()), {x},
                [name, slope = std::move(slope), input = x.value()](const Tensor& dy) {
                  return Gradients{Sum::product(dy, slope(widened(name, input)))};
                });
}

}  // namespace goldshard
