#pragma once

#include <cstdint>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

// Running error analysis (Higham, Accuracy and Stability of Numerical Algorithms, section 3.3).
// A formula written with these operations yields its true value, and beside it how far a kernel
// that evaluates the formula in f32 can be from that.
namespace goldshard::bounds {

/// Two f64 tensors of one shape.
struct Bounded {
  Tensor value;
  Tensor error;

  /// An input, which has no error.
  explicit Bounded(const Tensor& exact);
  /// A constant, which the kernel holds as an f32.
  Bounded(double constant);  // NOLINT(google-explicit-constructor)
  Bounded(Tensor true_value, const Tensor& bound);

  /// Applies something that only moves elements.
  template <class View>
  [[nodiscard]] Bounded viewed(View view) const {
    return {view(value), view(error)};
  }
};

/// After being written to memory as `dtype`.
[[nodiscard]] Bounded stored(const Bounded& x, DType dtype);

[[nodiscard]] Bounded operator+(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded operator-(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded operator-(const Bounded& x);
[[nodiscard]] Bounded operator*(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded operator/(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded select(const Tensor& condition, const Bounded& a, const Bounded& b);

[[nodiscard]] Bounded sqrt(const Bounded& x);
[[nodiscard]] Bounded exp(const Bounded& x);
[[nodiscard]] Bounded log(const Bounded& x);
[[nodiscard]] Bounded tanh(const Bounded& x);
[[nodiscard]] Bounded erf(const Bounded& x);
[[nodiscard]] Bounded sin(const Bounded& x);
[[nodiscard]] Bounded cos(const Bounded& x);
/// 1 / sqrt(x), for an `x` that no error takes below `least`.
[[nodiscard]] Bounded inverse_root(const Bounded& x, double least);
/// Less the maximum of its row. Any shift gives the same softmax, so that has no error of its own.
[[nodiscard]] Bounded shifted(const Bounded& x);
/// Over the last axis.
[[nodiscard]] Bounded softmax(const Bounded& scores);

// These add in f32, in any order.
[[nodiscard]] Bounded sum(const Bounded& x, int axis);
[[nodiscard]] Bounded matmul(const Bounded& a, const Bounded& b);
/// The last axis stays, with size 1.
[[nodiscard]] Bounded row_sum(const Bounded& x);
[[nodiscard]] Bounded row_mean(const Bounded& x);

/// What the `product` of a and b loses if it is cut anywhere, and each part is stored as `dtype`.
[[nodiscard]] Tensor split_error(const Tensor& product, const Tensor& a, const Tensor& b,
                                 DType dtype);

/// The ranks' `parts`, added in any order with every partial sum stored as `dtype`.
[[nodiscard]] Bounded add_stored(const std::vector<Bounded>& parts, DType dtype);

[[nodiscard]] Bounded transpose(const Bounded& x, int axis_a = -2, int axis_b = -1);
[[nodiscard]] Bounded reshape(const Bounded& x, const Shape& shape);

}  // namespace goldshard::bounds
