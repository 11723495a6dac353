#pragma once

#include <vector>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/testing/check_gradients.hpp>

#include "support/checks.hpp"

/// Checks by finite differences the gradient of an expression in `x[0]`, `x[1]` and so on.
#define CHECK_GRADIENTS(expression, ...) \
  CHECK(check_gradients([&](const std::vector<Variable>& x) { return expression; }, {__VA_ARGS__}))

namespace goldshard::test {

[[nodiscard]] inline Tensor noise(const Shape& shape, std::uint64_t seed = 1,
                                  DType dtype = DType::f32) {
  return cast(normal(shape, {.seed = seed}), dtype);
}

}  // namespace goldshard::test
