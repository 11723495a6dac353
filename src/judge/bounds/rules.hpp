#pragma once

#include <algorithm>
#include <cmath>

#include "core/indexing.hpp"
#include "judge/bounds/bounded.hpp"

// How one step passes errors on, and adds its own.

namespace goldshard::bounds {

// Unlike std::max, it leaves the compiler no branch.
inline double at_least(double x, double least) {
  return x < least ? least : x;
}

// A factor of 0 leaves no error, however large that was.
inline double times(double factor, double error) {
  const double product = factor * error;
  const double unless_exact = error == 0 ? 0 : product;
  return factor == 0 ? 0 : unless_exact;
}

// `value`, with the errors of `x` times a slope. The worst case may see a steeper one.
inline Number through(double value, const Number& x, double slope, double steepest) {
  const double gain = slope * slope;
  return {value, times(steepest, x.worst), times(gain, x.variance), times(gain, x.in_row),
          times(gain, x.in_all)};
}

inline Number with_errors(const Number& a, const Number& b) {
  return {a.value, a.worst + b.worst, a.variance + b.variance, a.in_row + b.in_row,
          a.in_all + b.in_all};
}

// `alike` is the chance that two elements make the same error. The errors of f32 operations may be
// those of an approximation, which lean to one side.
inline Number rounded(const Number& x, Rounding by = operation, double alike = 1) {
  const double worst = by.unit * (std::abs(x.value) + x.worst) + by.floor;
  const double stddev = by.error_stddev(std::abs(x.value) + std::sqrt(x.variance));
  return with_errors(x, {0, worst, stddev * stddev, 0, alike * stddev * stddev});
}

template <class F>
Number monotonic(F f, const Number& x, double least = -HUGE_VAL) {
  const double value = f(x.value);
  const auto slope_over = [&](double by) {
    const double below = f(at_least(x.value - by, least));
    const double slope = at_least(std::abs(f(x.value + by) - value), std::abs(value - below)) / by;
    return by == 0 ? 0 : slope;
  };
  return through(value, x, slope_over(reach(x)), slope_over(x.worst));
}

/// Once `x` is broadcast to `shape`, all copies of an element share its error. If several rows have
/// them, that is also most of what one index of an axis is tested on.
[[nodiscard]] Bounded shared(const Bounded& x, const Shape& shape);

template <class F>
Bounded zip(const Bounded& a, const Bounded& b, F f) {
  const Shape shape = broadcast_shapes("formula", a.shape(), b.shape());
  const Bounded left = broadcast(a, shape);
  if (numel(b.shape()) == 1)
    return left.map([f, y = shared(b, shape).numbers()[0]](const Number& x) { return f(x, y); });
  const Bounded right = broadcast(b, shape);
  return {shape,
          [f, x = left.numbers(), y = right.numbers()](std::int64_t i) { return f(x[i], y[i]); }};
}

}  // namespace goldshard::bounds
