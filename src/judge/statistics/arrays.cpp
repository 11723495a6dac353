#include "judge/statistics/arrays.hpp"
#include "core/indexing.hpp"

#include <bit>
#include <goldshard/tensor/reductions.hpp>
#include <numeric>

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
  const double top = largest(x);
  return top == 0 ? 1 : 0x1p24 / top;
}

}  // namespace

Tensor floats(const Tensor& x, const Shape& shape) {
  return contiguous(broadcast_to(cast(x, DType::f32), shape));
}

bool fits_in(const Tensor& values, DType dtype) {
  constexpr std::int64_t at_once = 1 << 20;
  if (!is_narrow(dtype)) return false;
  const Tensor flat = reshape(values, {values.numel()});
  for (std::int64_t first = 0; first < flat.numel(); first += at_once) {
    const Tensor part = slice(flat, 0, {first, std::min(first + at_once, flat.numel())});
    if (!all(equal(cast(cast(part, dtype), DType::f32), part))) return false;
  }
  return true;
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

double largest(const Tensor& x) {
  if (is_transposed(x)) return largest(transpose(x));
  const Reader reader(x);
  Chunk<float> scratch;
  std::uint32_t top = 0;  // Magnitudes have the order of their bits.
  for_each_chunk({0, x.numel()}, [&](Range range) {
    const float* values = reader.read(range, scratch);
    for (std::int64_t i = 0; i < range.size(); ++i) {
      const std::uint32_t size = std::bit_cast<std::uint32_t>(values[i]) & 0x7fffffffU;
      top = std::max(top, size < 0x7f800000U ? size : 0);
    }
  });
  return std::bit_cast<float>(top);
}

Tensor typical_size(const Tensor& x) {
  if (x.ndim() < 2 || x.numel() == 0)
    return full(x.shape(), norm(x) / std::sqrt(static_cast<double>(x.numel())));
  const std::int64_t width = x.size(-1);
  std::vector<double> rows(x.numel() / width);
  std::vector<double> columns(width);
  const Reader reader(x);
  Chunk<float> scratch;
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) {
    for_each_chunk({0, width}, [&](Range part) {
      const float* values =
          reader.read({row * width + part.begin, row * width + part.end}, scratch);
      for (std::int64_t i = 0; i < part.size(); ++i) columns[part.begin + i] += square(values[i]);
      rows[row] += std::transform_reduce(values, values + part.size(), 0.0, std::plus(), square);
    });
  }
  const double total = std::sqrt(std::reduce(rows.begin(), rows.end()));
  if (total == 0) return zeros(x.shape());
  for (double& row : rows) row = std::sqrt(row) / total;
  for (double& column : columns) column = std::sqrt(column);
  return times(broadcast_to(Tensor(with_size(x.shape(), -1, 1), rows), x.shape()),
               Tensor({width}, columns));
}

Tensor term_norms(const Tensor& a, const Tensor& b) {
  const double lift_a = headroom(a);
  const double lift_b = headroom(b);
  const auto squares = [](const Tensor& x, double lift) {
    const auto lifted = [=](double value) { return square(value * lift); };
    return is_transposed(x) ? transpose(pointwise(lifted, transpose(x))) : pointwise(lifted, x);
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
