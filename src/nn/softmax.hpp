#pragma once

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"

// The steps that attention shares with softmax and softcap. All tensors are already widened.
namespace goldshard {

inline void require_cap(std::string_view op, double cap) {
  if (!(cap >= 1e-38 && cap <= 1e38)) refuse(op, ": a cap must be from 1e-38 to 1e38, not ", cap);
}

[[nodiscard]] inline Tensor probabilities(const Tensor& x) {
  const Tensor e = exp(x - unsqueeze(max(x, -1), -1));
  return e / unsqueeze(sum(e, -1), -1);
}

/// dp - Σ p·dp. Times p, it is the gradient of the input.
[[nodiscard]] inline Tensor centered_gradient(const Tensor& p, const Tensor& dp) {
  return dp - unsqueeze(Sum::product(p, dp, {-1}).round(p.dtype()), -1);
}

}  // namespace goldshard
