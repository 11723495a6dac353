#pragma once

#include <string>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

// What kernels compute if they keep too few digits. All results are f32.
namespace goldshard {

/// `x` without the bits that a 16-bit `dtype` lacks.
[[nodiscard]] Tensor truncated(const Tensor& x, DType dtype);

/// A way in which f32 operands lose digits before they are multiplied.
struct NarrowOperands {
  const char* cause;
  std::string claim;
  Tensor (*apply)(const Tensor&);

  /// Those to try on a kernel whose inputs have this dtype.
  [[nodiscard]] static std::vector<NarrowOperands> likely_for(DType inputs);
};

/// An accumulator of 16 bits. It takes `block` terms at a time, in order.
struct NarrowAccumulator {
  DType dtype;
  std::int64_t block = 1;

  /// Those to try on a kernel whose inputs have this dtype.
  [[nodiscard]] static std::vector<NarrowAccumulator> likely_for(DType inputs);
  /// "<terms> are added up in bf16, one at a time"
  [[nodiscard]] std::string claim(const std::string& terms) const;

  /// Of a [..., M, K], and b [..., K, N] or [K, N].
  [[nodiscard]] Tensor matmul(const Tensor& a, const Tensor& b) const;
  /// Over the last axis.
  [[nodiscard]] Tensor sum(const Tensor& x) const;
  /// Over all axes but the last.
  [[nodiscard]] Tensor sum_of_rows(const Tensor& x) const;
  /// [count, N]: for each id, the sum of those rows of x [..., N] that `ids` [...] give it.
  [[nodiscard]] Tensor sum_by_id(const Tensor& x, const Tensor& ids, std::int64_t count) const;
};

}  // namespace goldshard
