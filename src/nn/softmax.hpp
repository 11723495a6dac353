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

/// Σ p·dp. The gradient of the input is p·(dp - that).
[[nodiscard]] inline Tensor centre_of(const Tensor& p, const Tensor& dp) {
  return unsqueeze(Sum::product(p, dp, {-1}).round(p.dtype()), -1);
}

}  // namespace goldshard
