#pragma once

#include <string_view>

#include <goldshard/tensor/tensor.hpp>

#include "core/text.hpp"

namespace goldshard {

inline void require_same_dtype(std::string_view op, const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype())
    refuse(op, ": ", describe(a), " and ", describe(b), " differ in dtype; cast one of them");
}

/// The type in which composites work on inputs of `dtype`: f32, or f64 for gradient checks.
[[nodiscard]] inline DType wide_dtype(DType dtype) {
  return dtype == DType::f64 ? DType::f64 : DType::f32;
}

inline void require_float(std::string_view op, const Tensor& x) {
  if (!is_float(x.dtype())) refuse(op, ": needs a float tensor, not ", describe(x));
}

/// The first step of a composite. It changes no value.
[[nodiscard]] inline Tensor widened(std::string_view op, const Tensor& x) {
  require_float(op, x);
  return cast(x, wide_dtype(x.dtype()));
}

}  // namespace goldshard
