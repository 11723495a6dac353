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

double sum_of_squares(const Reader& reader, Range range) {
  Chunk<float> scratch;
  double total = 0;
  for_each_chunk(range, [&](Range chunk) {
    const float* values = reader.read(chunk, scratch);
    total += totals_of<1, 0>(chunk.size(),
                             [=](std::int64_t i) { return std::array{square(values[i])}; })[0];
  });
  return total;
}

Reader floats_of(const Tensor& x) {
  return Reader(is_float(x.dtype()) ? x : cast(x, DType::f32));
}

}  // namespace

Tensor floats(const Tensor& x, const Shape& shape) {
  return contiguous(broadcast_to(cast(x, DType::f32), shape));
}

bool has_nan(const Tensor& x) {
  const Reader reader = floats_of(is_transposed(x) ? transpose(x) : x);
  return std::isnan(sum_of_squares(reader, {0, x.numel()}));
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

Tensor row_rms(const Tensor& x) {
  const Reader reader = floats_of(x);
  const Shape shape = with_size(x.shape(), -1, 1);
  const std::int64_t width = x.size(-1);
  std::vector<double> roots(numel(shape));
  for (std::int64_t row = 0; row < std::ssize(roots); ++row) {
    roots[row] = std::sqrt(sum_of_squares(reader, {row * width, (row + 1) * width}) /
                           static_cast<double>(width));
  }
  return {shape, roots};
}

double norm(const Tensor& x) {
  return std::sqrt(sum_of_squares(floats_of(is_transposed(x) ? transpose(x) : x), {0, x.numel()}));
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
    });
    rows[row] = sum_of_squares(reader, {row * width, (row + 1) * width});
  }
  const double total = std::sqrt(std::reduce(rows.begin(), rows.end()));
  if (total == 0) return zeros(x.shape());
  for (double& row : rows) row = std::sqrt(row) / total;
  for (double& column : columns) column = std::sqrt(column);
  return times(broadcast_to(Tensor(with_size(x.shape(), -1, 1), rows), x.shape()),
               Tensor({width}, columns));
}

Tensor only(const Tensor& x, int axis, const std::vector<Range>& ranges) {
  Shape shape(x.ndim(), 1);
  shape[axis] = x.size(axis);
  std::vector<double> keep(shape[axis]);
  for (const Range range : ranges) std::fill_n(keep.begin() + range.begin, range.size(), 1);
  return times(x, Tensor(shape, keep));
}

}  // namespace goldshard::arrays
