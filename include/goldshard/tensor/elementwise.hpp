#pragma once

#include <goldshard/tensor/tensor.hpp>

// Primitives: each returns its exact result, rounded once. Integers wrap, and their division
// truncates. Shapes broadcast as in NumPy. Dtypes must agree, and a plain number is first rounded
// to the tensor's dtype.
namespace goldshard {

/// A tensor, or a plain number that stands beside one.
class Operand {
 public:
  Operand(const Tensor& tensor) : tensor_(&tensor) {}  // NOLINT(google-explicit-constructor)
  Operand(double number) : number_(number) {}          // NOLINT(google-explicit-constructor)

  /// As a tensor; a number takes the dtype of `other`.
  [[nodiscard]] Tensor beside(const Operand& other) const;

 private:
  const Tensor* tensor_ = nullptr;
  double number_ = 0;
};

[[nodiscard]] Tensor operator+(Operand a, Operand b);
[[nodiscard]] Tensor operator-(Operand a, Operand b);
[[nodiscard]] Tensor operator*(Operand a, Operand b);
[[nodiscard]] Tensor operator/(Operand a, Operand b);
[[nodiscard]] Tensor operator-(const Tensor& x);
[[nodiscard]] Tensor abs(const Tensor& x);

/// Both propagate NaN, and put -0 below +0.
[[nodiscard]] Tensor minimum(Operand a, Operand b);
[[nodiscard]] Tensor maximum(Operand a, Operand b);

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
[[nodiscard]] Tensor equal(Operand a, Operand b);
[[nodiscard]] Tensor not_equal(Operand a, Operand b);
[[nodiscard]] Tensor less(Operand a, Operand b);
[[nodiscard]] Tensor less_equal(Operand a, Operand b);
[[nodiscard]] Tensor greater(Operand a, Operand b);
[[nodiscard]] Tensor greater_equal(Operand a, Operand b);
[[nodiscard]] Tensor logical_and(const Tensor& a, const Tensor& b);
[[nodiscard]] Tensor logical_or(const Tensor& a, const Tensor& b);
[[nodiscard]] Tensor logical_not(const Tensor& x);
[[nodiscard]] Tensor is_finite(const Tensor& x);

/// `a` where the boolean `condition` holds, and `b` elsewhere.
[[nodiscard]] Tensor select(const Tensor& condition, Operand a, Operand b);

}  // namespace goldshard
