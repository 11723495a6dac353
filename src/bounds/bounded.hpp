#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

#include "bounds/roundings.hpp"

// Running error analysis (Higham, Accuracy and Stability of Numerical Algorithms, section 3.3),
// with variances beside the worst cases. A formula written with these operations yields its true
// value, and how far a kernel that evaluates it in f32 may be from that. docs/verdicts.md derives
// the rules.
namespace goldshard::bounds {

/// A true value, and what is known of a correct kernel's error in it.
struct Number {
  double value = 0;
  double worst = 0;
  double variance = 0;
  /// The parts of the variance that may be one error for the whole row, and for the whole tensor.
  double in_row = 0;
  double in_all = 0;
};

/// A tensor of those. Rows lie along the last axis.
class Bounded {
 public:
  /// An input, which has no error.
  explicit Bounded(const Tensor& exact);
  /// A constant, which the kernel holds as an f32.
  Bounded(double constant);  // NOLINT(google-explicit-constructor)
  /// Element i, in row-major order, is `make(i)`.
  Bounded(Shape shape, const std::function<Number(std::int64_t)>& make);

  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] std::span<const Number> numbers() const { return *numbers_; }

  /// `f` of each element, in f64.
  [[nodiscard]] Tensor tensor(const std::function<double(const Number&)>& f) const;
  [[nodiscard]] Tensor value() const { return tensor(&Number::value); }
  [[nodiscard]] Bounded map(const std::function<Number(const Number&)>& f) const;
  /// Applies something that only moves elements.
  [[nodiscard]] Bounded viewed(const std::function<Tensor(const Tensor&)>& view) const;

 private:
  Shape shape_;
  std::shared_ptr<const std::vector<Number>> numbers_;
};

/// After being written to memory as `dtype`.
[[nodiscard]] Bounded stored(const Bounded& x, DType dtype);
/// A constant that the kernel may hold in `dtype`, or divide by the inverse of.
[[nodiscard]] Bounded held_as(double constant, DType dtype);
/// The same values without their errors, and the errors without their values.
[[nodiscard]] Bounded exactly(const Bounded& x);
[[nodiscard]] Bounded error_of(const Bounded& x);
/// `a`, with the errors of `b` too. It rounds nothing.
[[nodiscard]] Bounded with_errors(const Bounded& a, const Bounded& b);

// These broadcast.
[[nodiscard]] Bounded operator+(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded operator-(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded operator-(const Bounded& x);
[[nodiscard]] Bounded operator*(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded operator/(const Bounded& a, const Bounded& b);
[[nodiscard]] Bounded select(const Tensor& condition, const Bounded& a, const Bounded& b);

/// `x * x` would take the two errors for independent.
[[nodiscard]] Bounded square(const Bounded& x);
[[nodiscard]] Bounded sqrt(const Bounded& x);
[[nodiscard]] Bounded exp(const Bounded& x);
[[nodiscard]] Bounded log(const Bounded& x);
[[nodiscard]] Bounded tanh(const Bounded& x);
[[nodiscard]] Bounded erf(const Bounded& x);
[[nodiscard]] Bounded sin(const Bounded& x);
[[nodiscard]] Bounded cos(const Bounded& x);
/// 1 / sqrt(x), for an `x` that no error takes below `least`.
[[nodiscard]] Bounded inverse_root(const Bounded& x, double least);

[[nodiscard]] Bounded transpose(const Bounded& x, int axis_a = -2, int axis_b = -1);
[[nodiscard]] Bounded reshape(const Bounded& x, const Shape& shape);
[[nodiscard]] Bounded slice(const Bounded& x, int axis, Range range);
/// Along the first axis.
[[nodiscard]] Bounded concatenate(const std::vector<Bounded>& parts);

/// How far an error reaches: so far that nothing beyond needs a thought.
[[nodiscard]] double reach(const Number& x);

}  // namespace goldshard::bounds
