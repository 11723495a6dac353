#pragma once

#include <string>

#include <goldshard/goldshard.hpp>

#include "support/checks.hpp"

namespace goldshard::test {

/// "pass", "inconclusive", or the cause of the first failure.
[[nodiscard]] inline std::string cause_of(const Verdict& verdict) {
  for (const TensorVerdict& each : verdict.tensors) {
    if (each.status == Status::fail) return each.cause;
  }
  return to_string(verdict.status);
}

[[nodiscard]] inline Tensor bytes_as(DType dtype, const Tensor& x) {
  return Tensor::from_buffer(x.shape(), dtype, x.buffer());
}

[[nodiscard]] inline Tensor from_codes(const Shape& shape, const std::vector<double>& codes,
                                       DType dtype) {
  return bytes_as(dtype, Tensor(shape, codes, DType::u8));
}

[[nodiscard]] inline Tensor in_f32(const Tensor& x) {
  return cast(x, DType::f32);
}

}  // namespace goldshard::test
