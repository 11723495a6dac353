#include "bounds/sums.hpp"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_map>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "tensor/strided.hpp"

namespace goldshard::bounds {
namespace {

double signed_stddev(const Number& x) {
  return std::copysign(std::sqrt(x.variance), x.value);
}

// In the worst case n terms cost n - 1 roundings of their total magnitude. But roundings of either
// sign mostly cancel, and a few times the root of n holds (Higham and Mary 2019).
double summing_unit(double count) {
  return accumulation.unit * std::min(count, 4 * std::sqrt(count));
}

// The sum is one of `sums` in its tensor.
Number total_of(const Terms& terms, double count, double sums) {
  Number total = terms.errors;
  total.value = terms.value;
  total.worst += summing_unit(count) * terms.magnitude;

  // Errors cancel no better than they would with those signs. By chance alone, such a sum stays
  // within three standard deviations.
  const double signed_sum = std::max(std::abs(terms.if_scaled), std::abs(terms.if_shifted));
  if (const double excess = signed_sum * signed_sum - 9 * total.variance; excess > 0) {
    total.in_all += excess * total.in_all / total.variance;
    total.variance += excess;
    total.in_row += excess;
  }
  // Each step rounds the running total: a straight line to its peak, and a random walk about that.
  const double step = accumulation.unit * accumulation.unit / 3;
  const double peak = terms.peak * terms.peak;
  const double own = step * (count * (peak / 3 + terms.squares / 6) + terms.squares);
  total.variance += own + step * peak;
  total.in_all += own / sums + step * peak;
  return total;
}

// An error that may be this large, to the same side everywhere.
Number leaning(Number x, double bound) {
  x.worst += bound;
  x.variance += bound * bound / 9;
  x.in_all += bound * bound / 9;
  return x;
}

bool is_exact(const Bounded& x) {
  return std::all_of(x.numbers().begin(), x.numbers().end(),
                     [](const Number& n) { return n.worst == 0; });
}

}  // namespace

Bounded sum(const Bounded& x, int axis) {
  const Shape& shape = x.shape();
  if (axis < 0) axis += static_cast<int>(shape.size());
  const std::int64_t count = shape[axis];
  const std::int64_t stride = numel({shape.begin() + axis + 1, shape.end()});
  const Shape result = without_axis(shape, axis);
  return {result,
          [=, all = x.numbers(), sums = static_cast<double>(numel(result))](std::int64_t i) {
            Terms terms;
            float in_order = 0;
            for (std::int64_t k = 0; k < count; ++k) {
              const Number& term = all[(i / stride * count + k) * stride + i % stride];
              terms.value += term.value;
              terms.magnitude += std::abs(term.value) + term.worst;
              terms.squares += term.value * term.value + term.variance;
              terms.errors.worst += term.worst;
              terms.errors.variance += term.variance;
              terms.errors.in_all += term.in_all;
              terms.if_scaled += signed_stddev(term);
              if (stride == 1) terms.if_shifted += std::sqrt(term.in_row);
              if (stride > 1) terms.errors.in_row += term.in_row;
              terms.peak = std::max(terms.peak, std::abs(terms.value));
              in_order += static_cast<float>(term.value);
            }
            Number total = total_of(terms, static_cast<double>(count), sums);
            // Terms that differ by less than the total's last place all round the same way. How
            // much that costs is known only by trying.
            const double tried = std::isfinite(in_order) ? std::abs(in_order - terms.value) : 0;
            const double worst = std::max(total.worst, terms.errors.worst + 2 * tried);
            total = leaning(total, 2 * tried);
            total.worst = worst;
            return total;
          }};
}

Tensor row_totals(const Tensor& x) {
  return unsqueeze(goldshard::sum(x, -1), -1);
}

Bounded row_sum(const Bounded& x) {
  return reshape(sum(x, -1), with_size(x.shape(), -1, 1));
}

Bounded row_mean(const Bounded& x) {
  return row_sum(x) / static_cast<double>(x.shape().back());
}

Tensor copies_of_rows(const Tensor& b) {
  if (b.numel() == 0) return ones(with_size(b.shape(), -1, 1), DType::f64);
  const Tensor rows = contiguous(b);
  const std::int64_t count = b.numel() / b.size(-1);
  const auto bytes_of = [&](std::int64_t row) {
    return std::string_view(reinterpret_cast<const char*>(data_of<double>(rows) + row * b.size(-1)),
                            sizeof(double) * b.size(-1));
  };
  std::vector<double> copies(count);
  for (std::int64_t first = 0; first < count; first += b.size(-2)) {
    std::unordered_map<std::string_view, double> seen;
    for (std::int64_t row = first; row < first + b.size(-2); ++row) ++seen[bytes_of(row)];
    for (std::int64_t row = first; row < first + b.size(-2); ++row)
      copies[row] = seen[bytes_of(row)];
  }
  return {with_size(b.shape(), -1, 1), copies, DType::f64};
}

// The largest eigenvalue of a covariance is at most its Frobenius norm.
Tensor share_of_one_direction(const Tensor& variances, const Tensor& b) {
  const auto share = [](const Tensor& squares, const Tensor& trace) {
    return goldshard::select(greater(trace, 0), goldshard::sqrt(squares) / trace, 1);
  };
  const auto total = [](const Tensor& x) {
    return unsqueeze(goldshard::sum(row_totals(x), -2), -1);
  };
  const Tensor gram = goldshard::matmul(goldshard::transpose(b), b);
  return minimum(share(row_totals(variances * variances), row_totals(variances)) +
                     share(total(gram * gram), total(b * b)),
                 1);
}

void Product::add(const Bounded& a, const Bounded& b) {
  const Tensor x = a.value();
  const Tensor y = b.value();
  shape_ = with_size(x.shape(), -1, y.size(-1));
  terms_.resize(numel(shape_));
  count_ += x.size(-1);
  const auto gain = [&](auto field, const Tensor& amounts) {
    const Tensor held = contiguous(amounts);
    const double* next = data_of<double>(held);
    for (Terms& terms : terms_) std::invoke(field, terms) += *next++;
  };
  const auto largest = [](const Number& n) { return std::abs(n.value) + n.worst; };
  const auto mean_square = [](const Number& n) { return n.value * n.value + n.variance; };

  // In eight pieces, to see whether the running total rises above its end.
  const std::vector<std::int64_t> pieces = balanced_sizes(x.size(-1), 8);
  for (int i = 0; i < 8 && pieces[i] > 0; ++i) {
    const Range k = range_of(pieces, i);
    gain(&Terms::value, goldshard::matmul(goldshard::slice(x, -1, k), goldshard::slice(y, -2, k)));
    for (Terms& terms : terms_) terms.peak = std::max(terms.peak, std::abs(terms.value));
  }
  gain(&Terms::magnitude, goldshard::matmul(a.tensor(largest), b.tensor(largest)));
  gain(&Terms::squares, goldshard::matmul(a.tensor(mean_square), b.tensor(mean_square)));

  const auto error = [](double Number::*field) {
    return [=](Terms& terms) -> double& { return terms.errors.*field; };
  };
  if (!is_exact(a)) {
    const Tensor variances = a.tensor(&Number::variance);
    const Tensor inherited = goldshard::matmul(variances, y * y * copies_of_rows(y));
    const Tensor all = row_totals(variances);
    const Tensor common =
        goldshard::select(greater(all, 0), row_totals(a.tensor(&Number::in_all)) / all, 0);
    gain(error(&Number::worst), goldshard::matmul(a.tensor(&Number::worst), b.tensor(largest)));
    gain(error(&Number::variance), inherited);
    gain(error(&Number::in_row), inherited * share_of_one_direction(variances, y));
    gain(error(&Number::in_all), inherited * common);
    gain(&Terms::if_scaled, goldshard::matmul(a.tensor(signed_stddev), y));
    gain(&Terms::if_shifted, goldshard::matmul(goldshard::sqrt(a.tensor(&Number::in_row)), y));
  }
  if (!is_exact(b)) {  // Every row meets these errors, so they are not followed in detail.
    const Tensor inherited = goldshard::matmul(x * x, b.tensor(&Number::variance));
    gain(error(&Number::worst), goldshard::matmul(abs(x), b.tensor(&Number::worst)));
    gain(error(&Number::variance), inherited);
    gain(error(&Number::in_all), inherited);
    gain(&Terms::if_scaled, goldshard::matmul(x, b.tensor(signed_stddev)));
  }
}

// Tensor cores cut towards zero, so each term loses a share of the running total. Along the
// straight line that adds up. The walk about it has a mean whose variance is a twelfth of the
// squares.
Bounded Product::result() const {
  const auto count = static_cast<double>(count_);
  return {shape_, [&](std::int64_t i) {
            const Terms& terms = terms_[i];
            const double cut = count * product_truncation.unit;
            Number total = total_of(terms, count, static_cast<double>(terms_.size()));
            total.variance += cut * cut * terms.squares / 12;
            return leaning(total, cut * std::abs(terms.value) + count * product_truncation.floor);
          }};
}

Bounded matmul(const Bounded& a, const Bounded& b) {
  Product product;
  product.add(a, b);
  return product.result();
}

// Parts that share a sign add up to the result. The rest of them cancels, and however many parts
// there are, its roundings have the size of one rounding of the root of the terms' squares.
Bounded with_cuts(const Bounded& product, const Tensor& a, const Tensor& b, DType dtype) {
  const std::vector<double> squares = goldshard::matmul(a * a, b * b).to_vector();
  const Bounded scatter(product.shape(),
                        [&](std::int64_t i) { return Number{std::sqrt(squares[i])}; });
  const Bounded of_parts = stored(scatter, dtype).map([](Number n) {
    n.worst *= 4;
    return n;
  });
  return with_errors(stored(product, dtype), of_parts);
}

Bounded add_stored(const std::vector<Bounded>& parts, DType dtype) {
  Bounded total = 0.0;
  for (const Bounded& part : parts) total = total + exactly(part);
  total = exactly(total);
  Tensor magnitude = zeros({}, DType::f64);
  for (const Bounded& part : parts) {
    total = with_errors(total, part);
    magnitude =
        magnitude + part.tensor([](const Number& n) { return std::abs(n.value) + n.worst; });
  }
  const auto additions = static_cast<double>(parts.size() - 1);
  return with_errors(total, stored(Bounded(magnitude), dtype).map([=](const Number& n) {
    return Number{0, additions * n.worst, additions * n.variance, 0, additions * n.in_all};
  }));
}

}  // namespace goldshard::bounds
