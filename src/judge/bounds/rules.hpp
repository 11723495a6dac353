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

// `value`, with the variances of `x` times `gain`, and its worst case times `steepest`.
inline Number amplified(double value, const Number& x, double gain, double steepest) {
  return {value, times(steepest, x.worst), times(gain, x.variance), times(gain, x.in_row),
          times(gain, x.in_all)};
}

// `value`, with the errors of `x` times a slope. The worst case may see a steeper one.
inline Number through(double value, const Number& x, double slope, double steepest) {
  return amplified(value, x, slope * slope, steepest);
}

inline Number with_errors(const Number& a, const Number& b) {
  return {a.value, a.worst + b.worst, a.variance + b.variance, a.in_row + b.in_row,
          a.in_all + b.in_all};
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

/// Where a row of `shape` begins in an array of the shape `own`, which is broadcast to it.
inline std::int64_t start_of_row(const Shape& own, const Shape& shape, std::int64_t row) {
  std::int64_t start = 0;
  std::int64_t stride = own.empty() ? 1 : own.back();
  for (std::size_t back = 2; back <= own.size(); ++back) {
    const std::int64_t size = own[own.size() - back];
    if (size > 1) start += row % size * stride;
    row /= shape[shape.size() - back];
    stride *= size;
  }
  return start;
}

/// `f(x, y, i)` for each element i of `shape`. Nothing is copied to broadcast it. `f` adds
/// nothing to what a row shares.
template <class F>
Bounded zip(const Shape& shape, const Bounded& a, const Bounded& b, F f) {
  const Bounded left = shared(a, shape);
  const Bounded right = shared(b, shape);
  const auto is_flat = [&](const Bounded& x) {
    return numel(x.shape()) == 1 || numel(x.shape()) == numel(shape);
  };
  const bool is_one_run = is_flat(a) && is_flat(b);
  const std::int64_t width = is_one_run ? numel(shape) : shape.back();
  const auto is_constant = [&](const Bounded& x) {
    return is_one_run ? numel(x.shape()) == 1 : x.shape().empty() || x.shape().back() == 1;
  };
  const auto varying = [&](const Bounded& x, std::int64_t run) {
    return [all = x.numbers(), shift = start_of_row(x.shape(), shape, run) -
                                       run * width](std::int64_t i) { return all[i + shift]; };
  };
  const auto constant = [&](const Bounded& x, std::int64_t run) {
    return [n = x.numbers()[start_of_row(x.shape(), shape, run)]](std::int64_t) { return n; };
  };
  const auto reading = [&](const auto& of_a, const auto& of_b) {
    const auto of_run = [&](std::int64_t run) {
      return [f, x = of_a(left, run), y = of_b(right, run)](std::int64_t i) {
        return f(x(i), y(i), i);
      };
    };
    return Bounded(shape, width, of_run, left.may_share_in_rows() || right.may_share_in_rows());
  };
  if (is_constant(a) && is_constant(b) && width > 1) return zip(shape, broadcast(a, shape), b, f);
  if (is_constant(b)) return reading(varying, constant);
  return is_constant(a) ? reading(constant, varying) : reading(varying, varying);
}

template <class F>
Bounded zip(const Bounded& a, const Bounded& b, F f) {
  return zip(broadcast_shapes("formula", a.shape(), b.shape()), a, b,
             [f](const Number& x, const Number& y, std::int64_t) { return f(x, y); });
}

}  // namespace goldshard::bounds
