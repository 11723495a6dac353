#include "bounds/bounded.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "bounds/roundings.hpp"

namespace goldshard::bounds {
namespace {

Tensor largest(const Bounded& x) {
  return abs(x.value) + x.error;
}

Bounded rounded(const Bounded& x, Rounding by = operation) {
  return {x.value, x.error + by.unit * largest(x) + by.floor};
}

Bounded monotonic(Tensor (*function)(const Tensor&), const Bounded& x, double least = -HUGE_VAL) {
  const Tensor value = function(x.value);
  const Tensor low = function(maximum(x.value - x.error, least));
  return rounded({value, maximum(function(x.value + x.error) - value, value - low)});
}

// In the worst case n terms cost n - 1 roundings of their total magnitude. But roundings of either
// sign mostly cancel, and a few times the root of n holds (Higham and Mary 2019).
double summing_unit(std::int64_t terms) {
  const auto count = static_cast<double>(terms);
  return accumulation.unit * std::min(count, 4 * std::sqrt(count));
}

}  // namespace

Bounded::Bounded(const Tensor& exact)
    : value(cast(exact, DType::f64)), error(broadcast_to(zeros({}, DType::f64), exact.shape())) {}

Bounded::Bounded(double constant)
    : Bounded(full({}, constant, DType::f64),
              full({}, std::abs(constant - static_cast<float>(constant)), DType::f64)) {}

// An infinity is not a little off. Without this rule exp(-inf) would have no bound.
Bounded::Bounded(Tensor true_value, const Tensor& bound)
    : value(std::move(true_value)), error(goldshard::select(is_finite(value), bound, 0)) {}

Bounded stored(const Bounded& x, DType dtype) {
  return rounded(x, storing(dtype));
}

Bounded operator+(const Bounded& a, const Bounded& b) {
  return rounded({a.value + b.value, a.error + b.error});
}

Bounded operator-(const Bounded& a, const Bounded& b) {
  return a + -b;
}

Bounded operator-(const Bounded& x) {
  return {-x.value, x.error};
}

Bounded operator*(const Bounded& a, const Bounded& b) {
  return rounded({a.value * b.value, a.error * largest(b) + abs(a.value) * b.error});
}

Bounded operator/(const Bounded& a, const Bounded& b) {
  const Tensor value = a.value / b.value;
  return rounded({value, (a.error + abs(value) * b.error) / maximum(abs(b.value) - b.error, 0)});
}

Bounded select(const Tensor& condition, const Bounded& a, const Bounded& b) {
  return {goldshard::select(condition, a.value, b.value),
          goldshard::select(condition, a.error, b.error)};
}

Bounded sqrt(const Bounded& x) {
  return monotonic(goldshard::sqrt, x, 0);
}

// Kernels take 2 to the power of a rounded x · log2(e).
Bounded exp(const Bounded& x) {
  return monotonic(goldshard::exp, rounded(x));
}

Bounded log(const Bounded& x) {
  return monotonic(goldshard::log, x, 0);
}

// Kernels often compute these two as 1 minus something, so their error is relative to 1.
Bounded tanh(const Bounded& x) {
  return rounded(monotonic(goldshard::tanh, x), {0, 2 * operation.unit});
}

Bounded erf(const Bounded& x) {
  return rounded(monotonic(goldshard::erf, x), {0, 2 * operation.unit});
}

Bounded sin(const Bounded& x) {
  return rounded({goldshard::sin(x.value), x.error});
}

Bounded cos(const Bounded& x) {
  return rounded({goldshard::cos(x.value), x.error});
}

Bounded inverse_root(const Bounded& x, double least) {
  const Tensor value = 1 / goldshard::sqrt(x.value);
  const Tensor high = 1 / goldshard::sqrt(maximum(x.value - x.error, least));
  const Tensor low = 1 / goldshard::sqrt(x.value + x.error);
  return rounded({value, maximum(high - value, value - low)},
                 {2 * operation.unit, operation.floor});
}

Bounded shifted(const Bounded& x) {
  return x - Bounded(unsqueeze(max(x.value, -1), -1));
}

// A share is highest when its own score is high and all others are low. Dividing a bounded
// exponential by a bounded sum would lose that, and all bounds once scores are uncertain by 1.
Bounded softmax(const Bounded& scores) {
  const Bounded x = shifted(scores);
  const auto total = [](const Tensor& t) { return unsqueeze(goldshard::sum(t, -1), -1); };
  const auto share = [&](const Tensor& own, const Tensor& others) {
    return own / (own + maximum(total(others) - others, 0));
  };
  const Tensor doubt = minimum(rounded(x).error + operation.unit, 300);  // exp must not overflow.
  const Tensor e = goldshard::exp(x.value);
  const Tensor high = goldshard::exp(x.value + doubt);
  const Tensor low = goldshard::exp(x.value - doubt);
  const Tensor value = e / total(e);
  return rounded({value, maximum(share(high, low) - value, value - share(low, high))},
                 {summing_unit(x.value.size(-1)) + operation.unit, operation.floor});
}

Bounded sum(const Bounded& x, int axis) {
  const Tensor errors = x.error + summing_unit(x.value.size(axis)) * largest(x);
  return {goldshard::sum(x.value, axis), goldshard::sum(errors, axis)};
}

Bounded matmul(const Bounded& a, const Bounded& b) {
  const Tensor of_a = a.error + summing_unit(a.value.size(-1)) * largest(a);
  const Tensor value = goldshard::matmul(a.value, b.value);
  const Tensor per_term = product_truncation.unit * abs(value) + product_truncation.floor;
  return {value, goldshard::matmul(of_a, largest(b)) + goldshard::matmul(abs(a.value), b.error) +
                     per_term * static_cast<double>(a.value.size(-1))};
}

// Parts that share a sign add up to the result. The rest of them cancels, and however many parts
// there are, its roundings have the size of one rounding of the root of the terms' squares.
Tensor split_error(const Tensor& product, const Tensor& a, const Tensor& b, DType dtype) {
  const Tensor scatter = goldshard::sqrt(goldshard::matmul(a * a, b * b));
  return storing(dtype).unit * (abs(product) + 4 * scatter);
}

Bounded row_sum(const Bounded& x) {
  return sum(x, -1).viewed([](const Tensor& sums) { return unsqueeze(sums, -1); });
}

Bounded row_mean(const Bounded& x) {
  return row_sum(x) / static_cast<double>(x.value.size(-1));
}

Bounded add_stored(const std::vector<Bounded>& parts, DType dtype) {
  const double unit = storing(dtype).unit * static_cast<double>(parts.size() - 1);
  Bounded total = 0.0;
  for (const Bounded& part : parts) {
    total = {total.value + part.value, total.error + part.error + unit * largest(part)};
  }
  return total;
}

Bounded transpose(const Bounded& x, int axis_a, int axis_b) {
  return x.viewed([=](const Tensor& t) { return goldshard::transpose(t, axis_a, axis_b); });
}

Bounded reshape(const Bounded& x, const Shape& shape) {
  return x.viewed([&](const Tensor& t) { return goldshard::reshape(t, shape); });
}

}  // namespace goldshard::bounds
