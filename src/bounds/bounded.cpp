#include "bounds/bounded.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "tensor/strided.hpp"

namespace goldshard::bounds {
namespace {

// A factor of 0 leaves no error, however large that was.
double times(double factor, double error) {
  return factor == 0 || error == 0 ? 0 : factor * error;
}

// `value`, with the errors of `x` times a slope. The worst case may see a steeper one.
Number through(double value, const Number& x, double slope, double steepest) {
  const double gain = slope * slope;
  return {value, times(steepest, x.worst), times(gain, x.variance), times(gain, x.in_row),
          times(gain, x.in_all)};
}

Number with_errors(const Number& a, const Number& b) {
  return {a.value, a.worst + b.worst, a.variance + b.variance, a.in_row + b.in_row,
          a.in_all + b.in_all};
}

// `alike` is the chance that two elements make the same error. The errors of f32 operations may be
// those of an approximation, which lean to one side.
Number rounded(const Number& x, Rounding by = operation, double alike = 1) {
  const double worst = by.unit * (std::abs(x.value) + x.worst) + by.floor;
  const double stddev = by.error_stddev(std::abs(x.value) + std::sqrt(x.variance));
  return with_errors(x, {0, worst, stddev * stddev, 0, alike * stddev * stddev});
}

Number monotonic(double (*f)(double), const Number& x, double least = -HUGE_VAL) {
  const double value = f(x.value);
  const auto slope_over = [&](double by) {
    if (by == 0) return 0.0;
    const double below = f(std::max(x.value - by, least));
    return std::max(std::abs(f(x.value + by) - value), std::abs(value - below)) / by;
  };
  return through(value, x, slope_over(reach(x)), slope_over(x.worst));
}

// All copies of an element share its error.
Bounded broadcast(const Bounded& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  const bool fills_rows = x.shape().empty() || x.shape().back() < shape.back();
  const auto sources = static_cast<double>(x.numbers().size());
  const Bounded shared = x.map([=](Number n) {
    if (fills_rows) n.in_row = n.variance;
    n.in_all = std::max(n.in_all, n.variance / sources);
    return n;
  });
  return sources == 1 ? shared
                      : shared.viewed([&](const Tensor& t) { return broadcast_to(t, shape); });
}

template <class F>
Bounded zip(const Bounded& a, const Bounded& b, F f) {
  const Shape shape = broadcast_shapes("formula", a.shape(), b.shape());
  const Bounded left = broadcast(a, shape);
  const Bounded right = broadcast(b, shape);
  return {shape, [&, x = left.numbers(), y = right.numbers()](std::int64_t i) {
            return f(x[x.size() == 1 ? 0 : i], y[y.size() == 1 ? 0 : i]);
          }};
}

// Equal values round alike. This is the chance that two of those in `x` are stored as the same one.
double chance_of_equals(const Bounded& x, DType dtype) {
  if (size_of(dtype) > 2) return 1;
  std::vector<double> counts(1 << 15);
  double all = 0;
  for (const Number& n : x.numbers()) {
    if (n.value == 0 || !std::isfinite(n.value)) continue;
    const double size = std::abs(n.value);
    ++counts[dtype == DType::f16 ? bits_of(round_to<Half>(size))
                                 : bits_of(round_to<BFloat16>(size))];
    ++all;
  }
  double pairs = 0;
  for (const double count : counts) pairs += count * count;
  return all == 0 ? 1 : pairs / (all * all);
}

}  // namespace

Bounded::Bounded(const Tensor& exact)
    : Bounded(exact.shape(),
              [values = exact.to_vector()](std::int64_t i) { return Number{values[i]}; }) {}

Bounded::Bounded(double constant)
    : Bounded({}, [=](std::int64_t) {
        const double off = std::abs(constant - static_cast<float>(constant));
        return Number{constant, off, off * off, off * off, off * off};
      }) {}

// An infinity is not a little off. Without this rule exp(-inf) would have no bound.
Bounded::Bounded(Shape shape, const std::function<Number(std::int64_t)>& make)
    : shape_(std::move(shape)) {
  std::vector<Number> all(numel(shape_));
  parallel_for(std::ssize(all), elementwise_grain / 8, [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) {
      const Number n = make(i);
      all[i] = std::isfinite(n.value) ? n : Number{n.value};
    }
  });
  numbers_ = std::make_shared<const std::vector<Number>>(std::move(all));
}

Tensor Bounded::tensor(const std::function<double(const Number&)>& f) const {
  const Fresh<double> out = allocate<double>(shape_);
  parallel_for(numel(shape_), elementwise_grain, [&](Range range) {
    for (std::int64_t i = range.begin; i < range.end; ++i) out.data[i] = f((*numbers_)[i]);
  });
  return out.tensor;
}

Bounded Bounded::map(const std::function<Number(const Number&)>& f) const {
  return {shape_, [&](std::int64_t i) { return f((*numbers_)[i]); }};
}

Bounded Bounded::viewed(const std::function<Tensor(const Tensor&)>& view) const {
  const Tensor sources = contiguous(view(goldshard::reshape(arange(numel(shape_)), shape_)));
  return {sources.shape(), [this, from = data_of<std::int64_t>(sources)](std::int64_t i) {
            return (*numbers_)[from[i]];
          }};
}

double reach(const Number& x) {
  return std::min(x.worst, 5 * std::sqrt(x.variance));
}

Bounded stored(const Bounded& x, DType dtype) {
  return x.map([by = storing(dtype), alike = chance_of_equals(x, dtype)](const Number& n) {
    return rounded(n, by, alike);
  });
}

Bounded held_as(double constant, DType dtype) {
  const auto lost = [=](double x) {
    return std::abs(cast(full({}, x, DType::f64), dtype).item() / x - 1);
  };
  if (constant == 0) return 0.0;
  const double off = std::abs(constant) *
                     std::min(std::max(lost(constant), lost(1 / constant)), storing(dtype).unit);
  return {{}, [=](std::int64_t) { return Number{constant, off, off * off / 3, 0, off * off / 3}; }};
}

Bounded exactly(const Bounded& x) {
  return x.map([](const Number& n) { return Number{n.value}; });
}

Bounded error_of(const Bounded& x) {
  return x.map([](const Number& n) { return with_errors({}, n); });
}

Bounded with_errors(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](const Number& x, const Number& y) { return with_errors(x, y); });
}

Bounded operator+(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](Number x, const Number& y) {
    x.value += y.value;
    return rounded(with_errors(x, y));
  });
}

Bounded operator-(const Bounded& a, const Bounded& b) {
  return a + -b;
}

Bounded operator-(const Bounded& x) {
  return x.map([](const Number& n) { return with_errors({-n.value}, n); });
}

Bounded operator*(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](const Number& x, const Number& y) {
    const double size = std::sqrt(y.value * y.value + y.variance);
    return rounded(with_errors(through(x.value * y.value, x, size, std::abs(y.value) + y.worst),
                               through(0, y, x.value, std::abs(x.value))));
  });
}

Bounded operator/(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](const Number& x, const Number& y) {
    const double value = x.value / y.value;
    const auto over = [&](double by) { return 1 / std::max(std::abs(y.value) - by, 0.0); };
    const Number both = with_errors(x, through(0, y, value, std::abs(value)));
    return rounded(through(value, both, over(reach(y)), over(y.worst)));
  });
}

Bounded select(const Tensor& condition, const Bounded& a, const Bounded& b) {
  const Shape shape = broadcast_shapes("formula", condition.shape(),
                                       broadcast_shapes("formula", a.shape(), b.shape()));
  const auto holds = broadcast_to(condition, shape).to_vector<std::uint8_t>();
  const std::array sides{broadcast(b, shape), broadcast(a, shape)};
  return {shape, [&](std::int64_t i) {
            const std::span<const Number> side = sides.at(holds[i]).numbers();
            return side[side.size() == 1 ? 0 : i];
          }};
}

Bounded square(const Bounded& x) {
  return x.map([](const Number& n) {
    const double slope = 2 * std::abs(n.value);
    return rounded(through(n.value * n.value, n, slope + reach(n), slope + n.worst));
  });
}

Bounded sqrt(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(monotonic(std::sqrt, n, 0)); });
}

// Kernels take 2 to the power of a rounded x · log2(e).
Bounded exp(const Bounded& x) {
  return x.map([](const Number& n) {
    return rounded(std::isfinite(n.value) ? monotonic(std::exp, rounded(n))
                                          : Number{std::exp(n.value)});
  });
}

Bounded log(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(monotonic(std::log, n, 0)); });
}

Bounded tanh(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(rounded(monotonic(std::tanh, n)), near_one); });
}

Bounded erf(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(rounded(monotonic(std::erf, n)), near_one); });
}

Bounded sin(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(through(std::sin(n.value), n, 1, 1)); });
}

Bounded cos(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(through(std::cos(n.value), n, 1, 1)); });
}

Bounded inverse_root(const Bounded& x, double least) {
  return x.map([=](const Number& n) {
    return rounded(monotonic([](double v) { return 1 / std::sqrt(v); }, n, least),
                   {2 * operation.unit, operation.floor});
  });
}

Bounded transpose(const Bounded& x, int axis_a, int axis_b) {
  const Bounded moved =
      x.viewed([=](const Tensor& t) { return goldshard::transpose(t, axis_a, axis_b); });
  const auto last = std::ssize(x.shape()) - 1;
  if (axis_a != -1 && axis_b != -1 && axis_a != last && axis_b != last) return moved;
  return moved.map([](Number n) {
    n.in_row = 0;
    return n;
  });
}

Bounded reshape(const Bounded& x, const Shape& shape) {
  return x.viewed([&](const Tensor& t) { return goldshard::reshape(t, shape); });
}

Bounded slice(const Bounded& x, int axis, Range range) {
  return x.viewed([=](const Tensor& t) { return goldshard::slice(t, axis, range); });
}

Bounded concatenate(const std::vector<Bounded>& parts) {
  Shape shape = with_size(parts.at(0).shape(), 0, 0);
  std::vector<Number> all;
  for (const Bounded& part : parts) {
    all.insert(all.end(), part.numbers().begin(), part.numbers().end());
    shape[0] += part.shape()[0];
  }
  return {shape, [&](std::int64_t i) { return all[i]; }};
}

}  // namespace goldshard::bounds
