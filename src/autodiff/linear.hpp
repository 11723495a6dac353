#pragma once

#include <functional>
#include <optional>

#include <goldshard/autodiff/variable.hpp>

namespace goldshard {

/// What a layer whose product is spread over ranks does differently.
struct LinearEnds {
  /// Rounds the product and the bias, as one sum, to the result.
  std::function<Tensor(const Sum& product, const Sum& bias)> round;
  /// Turns the result's gradient into that of the whole product, if they differ.
  std::function<Tensor(const Tensor& dy)> whole_gradient = {};
};

[[nodiscard]] Variable linear(const Variable& x, const Variable& weight,
                              const std::optional<Variable>& bias, const LinearEnds& ends);

}  // namespace goldshard
