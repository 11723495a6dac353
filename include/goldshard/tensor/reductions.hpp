#pragma once

#include <cstdint>

#include <goldshard/tensor/tensor.hpp>

// Reductions over one axis, which they remove, or over all. Sums, means and products of matrices
// are exact and rounded once; integers wrap, and their mean truncates. The mean of nothing is an
// InputError.
namespace goldshard {

[[nodiscard]] Tensor sum(const Tensor& x);
[[nodiscard]] Tensor sum(const Tensor& x, int axis);
[[nodiscard]] Tensor mean(const Tensor& x);
[[nodiscard]] Tensor mean(const Tensor& x, int axis);

/// These propagate NaN and put -0 below +0. An empty axis gives the type's last value in the
/// other direction: -inf for `max` of floats.
[[nodiscard]] Tensor max(const Tensor& x, int axis);
[[nodiscard]] Tensor min(const Tensor& x, int axis);
/// The lowest index of the maximum, as i64.
[[nodiscard]] Tensor argmax(const Tensor& x, int axis);

/// Whether every, or any, element of a boolean tensor is true.
[[nodiscard]] bool all(const Tensor& x);
[[nodiscard]] bool any(const Tensor& x);

/// a [..., M, K] times b [K, N] or [..., K, N], giving [..., M, N].
[[nodiscard]] Tensor matmul(const Tensor& a, const Tensor& b);

/// 2·M·N·K for every matrix product that this thread has evaluated so far.
[[nodiscard]] std::int64_t matmul_flops();

}  // namespace goldshard
