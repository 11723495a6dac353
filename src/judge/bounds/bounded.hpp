#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

#include "core/parallel_for.hpp"
#include "core/vectorized.hpp"
#include "judge/bounds/number.hpp"
#include "tensor/strided.hpp"

// Running error analysis (Higham, Accuracy and Stability of Numerical Algorithms, section 3.3),
// with variances beside the worst cases. A formula written with these operations yields its true
// value, and how far a kernel that evaluates it in f32 may be from that. docs/tolerances.md derives
// the rules.
namespace goldshard::bounds {

/// A tensor of `Number`s. Rows lie along the last axis. Each field is an array of its own, so that
/// loops over them vectorize. Roundings are applied only as the elements are read, so they take no
/// pass over memory.
class Bounded {
 public:
  /// Reads the elements of a `Bounded` that is still alive, in row-major order.
  struct Numbers {
    std::array<const double*, 5> fields;
    Roundings due;

    [[nodiscard]] Number operator[](std::int64_t i) const {
      return due({fields[0][i], fields[1][i], fields[2][i], fields[3][i], fields[4][i]});
    }
  };
  /// In the order of `Number`'s fields: f64 tensors of one shape.
  using Fields = std::array<Tensor, 5>;

  /// An input, which has no error.
  explicit Bounded(const Tensor& exact);
  /// A constant, which the kernel holds as an f32.
  Bounded(double constant);  // NOLINT(google-explicit-constructor)
  explicit Bounded(const Fields& fields);
  /// Element i, in row-major order, is `make(i)`.
  template <class Make>
  Bounded(const Shape& shape, const Make& make)
      : Bounded(shape, numel(shape), [&](std::int64_t) { return make; }) {}
  /// Element i is `of_run(i / width)(i)`. Unless it `shares_in_rows`, their `in_row` is 0.
  template <class OfRun>
  Bounded(const Shape& shape, std::int64_t width, const OfRun& of_run, bool shares_in_rows = true)
      : fields_(fresh_fields(shape, shares_in_rows)) {
    std::array<double*, 5> out{};
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = const_cast<double*>(data_of<double>(fields_[i]));
    if (!shares_in_rows) out[3] = out[4];  // There it is overwritten at once.
    const auto fill = [&](std::int64_t run, Range some) {
      // An infinity is not a little off. Without this rule exp(-inf) would have no bound.
      for_each_index(some, [make = of_run(run), out](std::int64_t i) {
        const Number n = make(i);
        const bool is_finite = std::abs(n.value) < HUGE_VAL;
        out[0][i] = n.value;
        out[1][i] = is_finite ? n.worst : 0;
        out[2][i] = is_finite ? n.variance : 0;
        out[3][i] = is_finite ? n.in_row : 0;
        out[4][i] = is_finite ? n.in_all : 0;
      });
    };
    parallel_for(numel(shape), elementwise_grain / 4, [&](Range some) {
      for (std::int64_t run = some.begin / width; run * width < some.end; ++run)
        fill(run, {std::max(run * width, some.begin), std::min((run + 1) * width, some.end)});
    });
  }

  [[nodiscard]] const Shape& shape() const { return fields_[0].shape(); }
  [[nodiscard]] Numbers numbers() const;
  /// Whether no element has an error.
  [[nodiscard]] bool is_exact() const;
  /// If not, all of `in_row` is 0.
  [[nodiscard]] bool may_share_in_rows() const;
  [[nodiscard]] std::vector<Tensor> fields() const;
  [[nodiscard]] Tensor value() const { return fields_[0]; }
  [[nodiscard]] Tensor worst() const;
  [[nodiscard]] Tensor variance() const;
  [[nodiscard]] Tensor in_row() const { return fields_[3]; }
  [[nodiscard]] Tensor in_all() const;

  /// After one more rounding, whose floor is small beside its unit.
  [[nodiscard]] Bounded rounded(Rounding by = operation, double alike = 1) const;
  /// The same errors, with other values. Those must have the same sizes if roundings are due.
  [[nodiscard]] Bounded with_value(const Tensor& value) const;

  /// `f` of each element, as a `T`.
  template <class T = double, class F>
  [[nodiscard]] Tensor tensor(F f) const {
    const Fresh<T> out = allocate<T>(shape());
    parallel_for(numel(shape()), elementwise_grain, [&](Range range) {
      for_each_index(range, [f, x = numbers(), to = out.data](std::int64_t i) {
        to[i] = static_cast<T>(f(x[i]));
      });
    });
    return out.tensor;
  }
  template <class F>
  [[nodiscard]] Bounded map(F f) const {
    return {shape(), [f, x = numbers()](std::int64_t i) { return f(x[i]); }};
  }
  /// The same for an `f` that passes on what a row shares, and adds nothing to that.
  template <class F>
  [[nodiscard]] Bounded carried(F f) const {
    const auto all = [f, x = numbers()](std::int64_t i) { return f(x[i]); };
    return {shape(), numel(shape()), [&](std::int64_t) { return all; }, may_share_in_rows()};
  }
  /// The same numbers, with no roundings due.
  [[nodiscard]] Bounded settled() const;
  /// Applies something that only moves elements. Zeros that it adds are exact if this is settled.
  [[nodiscard]] Bounded viewed(const std::function<Tensor(const Tensor&)>& view) const;

 private:
  friend Bounded concatenate(const std::vector<Bounded>& parts, int axis);

  static Fields fresh_fields(const Shape& shape, bool shares_in_rows);

  Fields fields_;
  Roundings due_;
};

/// While it lives, this thread's formulas are of one block of rows among `count`. An error that a
/// row shares is then a smaller part of what the whole tensor may share.
class OneOfBlocks {
 public:
  explicit OneOfBlocks(double count);
  ~OneOfBlocks();
  OneOfBlocks(const OneOfBlocks&) = delete;
  OneOfBlocks& operator=(const OneOfBlocks&) = delete;

  /// How many elements the whole has, if a block has this shape.
  [[nodiscard]] static double elements(const Shape& shape);

 private:
  double outer_;
};

/// Equal values round alike. This is the chance that two of a contiguous f64 `x` are stored as one.
[[nodiscard]] double chance_of_equals(const Tensor& x, DType dtype);
/// After being written to memory as `dtype`.
[[nodiscard]] Bounded stored(const Bounded& x, DType dtype);
/// The same, with the roots of its variances in their place. Where infinities met, nothing is
/// known, and so the errors are 0.
[[nodiscard]] Bounded stored_with_stddevs(const Bounded& x, DType dtype);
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

[[nodiscard]] Bounded broadcast(const Bounded& x, const Shape& shape);
[[nodiscard]] Bounded transpose(const Bounded& x, int axis_a = -2, int axis_b = -1);
[[nodiscard]] Bounded reshape(const Bounded& x, const Shape& shape);
[[nodiscard]] Bounded slice(const Bounded& x, int axis, Range range);
[[nodiscard]] Bounded concatenate(const std::vector<Bounded>& parts, int axis = 0);

/// Of all worst cases, after one more f32 operation. If it is small, short series serve for the
/// slopes of functions.
[[nodiscard]] double largest_error(const Bounded& x);

}  // namespace goldshard::bounds
