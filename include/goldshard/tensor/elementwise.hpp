#pragma once

#include <goldshard/tensor/tensor.hpp>

// Primitives: each returns its exact result, rounded once. Integers wrap, and their division
// truncates. Shapes broadcast as in NumPy. Dtypes must agree, and a plain number is first rounded
// to the tensor's dtype.
namespace goldshard {

namespace detail {
struct Operands;
}

/// An argument that may be a tensor, or a plain number that stands beside one.
class TensorOrNumber {
 public:
  TensorOrNumber(const Tensor& x) : tensor_(&x) {}  // NOLINT(google-explicit-constructor)
  TensorOrNumber(double x) : number_(x) {}          // NOLINT(google-explicit-constructor)

 private:
  friend struct detail::Operands;

  const Tensor* tensor_ = nullptr;
  double number_ = 0;
};

[[nodiscard]] Tensor operator+(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor operator-(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor operator*(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor operator/(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor operator-(const Tensor& x);
[[nodiscard]] Tensor abs(const Tensor& x);

/// Both propagate NaN, and put -0 below +0.
[[nodiscard]] Tensor minimum(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor maximum(TensorOrNumber a, TensorOrNumber b);

[[nodiscard]] Tensor sqrt(const Tensor& x);
[[nodiscard]] Tensor exp(const Tensor& x);
[[nodiscard]] Tensor log(const Tensor& x);
[[nodiscard]] Tensor tanh(const Tensor& x);
[[nodiscard]] Tensor erf(const Tensor& x);
[[nodiscard]] Tensor sin(const Tensor& x);
[[nodiscard]] Tensor cos(const Tensor& x);

/// 1 / (1 + exp(-x)): a composite, evaluated in f32.
[[nodiscard]] Tensor sigmoid(const Tensor& x);

// These return `boolean` tensors.
[[nodiscard]] Tensor equal(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor not_equal(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor less(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor less_equal(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor greater(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor greater_equal(TensorOrNumber a, TensorOrNumber b);
[[nodiscard]] Tensor logical_and(const Tensor& a, const Tensor& b);
[[nodiscard]] Tensor logical_or(const Tensor& a, const Tensor& b);
[[nodiscard]] Tensor logical_not(const Tensor& x);
[[nodiscard]] Tensor is_finite(const Tensor& x);

/// `a` where the boolean `condition` holds, and `b` elsewhere.
[[nodiscard]] Tensor select(const Tensor& condition, TensorOrNumber a, TensorOrNumber b);

}  // namespace goldshard
