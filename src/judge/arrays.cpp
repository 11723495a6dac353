#include "judge/arrays.hpp"

#include <goldshard/tensor/reductions.hpp>

namespace goldshard::arrays {
namespace {

std::int64_t width_of(const Tensor& x) {
  return x.ndim() == 0 ? 1 : x.size(-1);
}

template <class Visit>
void for_each_cell(const Tensor& x, Visit visit) {
  const Tensor held = floats(x, x.shape());
  const float* data = data_of<float>(held);
  const std::int64_t width = width_of(x);
  const std::int64_t rows = width == 0 ? 0 : x.numel() / width;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t column = 0; column < width; ++column) visit(row, column, *data++);
  }
}

template <class Term, class Finish>
Tensor reduce_rows(const Tensor& x, Term term, Finish finish) {
  Shape shape = x.shape();
  const auto width = static_cast<double>(std::exchange(shape.back(), 1));
  std::vector<double> totals(numel(shape));
  for_each_cell(x, [&](auto row, auto, double value) { totals[row] += term(value); });
  for (double& total : totals) total = finish(total / width);
  return {shape, totals};
}

// A factor that puts the largest square at 2^48: high, so that f32 has room for small ones below.
double headroom(const Tensor& x) {
  double largest = 0;
  for_each_cell(x, [&](auto, auto, double value) { largest = std::max(largest, std::abs(value)); });
  return largest == 0 ? 1 : 0x1p24 / largest;
}

}  // namespace

Tensor floats(const Tensor& x, const Shape& shape) {
  return contiguous(broadcast_to(cast(x, DType::f32), shape));
}

Tensor plus(const Tensor& a, const Tensor& b) {
  return pointwise([](double x, double y) { return x + y; }, a, b);
}

Tensor times(const Tensor& a, const Tensor& b) {
  return pointwise([](double x, double y) { return x * y; }, a, b);
}

Tensor times(const Tensor& a, double factor) {
  return factor == 1 ? a : pointwise([=](double x) { return x * factor; }, a);
}

Tensor hypot(const Tensor& a, const Tensor& b) {
  return pointwise([](double x, double y) { return in_quadrature(x, y); }, a, b);
}

Tensor as_matrix(const Tensor& x) {
  return reshape(x, {-1, width_of(x)});
}

Tensor row_mean(const Tensor& x) {
  return reduce_rows(x, std::identity(), std::identity());
}

Tensor row_rms(const Tensor& x) {
  return reduce_rows(x, square, [](double mean) { return std::sqrt(mean); });
}

double norm(const Tensor& x) {
  double total = 0;
  for_each_cell(x, [&](auto, auto, double value) { total += value * value; });
  return std::sqrt(total);
}

Tensor typical_size(const Tensor& x) {
  const double total = norm(x);
  if (x.ndim() < 2 || total == 0)
    return full(x.shape(), total / std::sqrt(static_cast<double>(x.numel())));
  std::vector<double> rows(x.numel() / x.size(-1));
  std::vector<double> columns(x.size(-1));
  for_each_cell(x, [&](auto row, auto column, double value) {
    rows[row] += value * value;
    columns[column] += value * value;
  });
  Fresh<float> out = allocate<float>(x.shape());
  for (const double row : rows) {
    for (const double column : columns)
      *out.data++ = static_cast<float>(std::sqrt(row * column) / total);
  }
  return out.tensor;
}

Tensor term_norms(const Tensor& a, const Tensor& b) {
  const double lift_a = headroom(a);
  const double lift_b = headroom(b);
  const auto squares = [](const Tensor& x, double lift) {
    return pointwise([=](double value) { return square(value * lift); }, x);
  };
  return pointwise([=](double total) { return std::sqrt(total) / (lift_a * lift_b); },
                   matmul(squares(a, lift_a), squares(b, lift_b)));
}

Tensor only(const Tensor& x, int axis, const std::vector<Range>& ranges) {
  Shape shape(x.ndim(), 1);
  shape[axis] = x.size(axis);
  std::vector<double> keep(shape[axis]);
  for (const Range range : ranges) std::fill_n(keep.begin() + range.begin, range.size(), 1);
  return times(x, Tensor(shape, keep));
}

}  // namespace goldshard::arrays
