#pragma once

#include <goldshard/optim/optimizer.hpp>

#include "support/gradients.hpp"

namespace goldshard::test {

/// Adds `gradient` to that of `parameter`, as one term.
inline void give_gradient(const Parameter& parameter, const Tensor& gradient) {
  backward(parameter, gradient);
}

}  // namespace goldshard::test
