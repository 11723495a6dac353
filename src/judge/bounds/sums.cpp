#include "judge/bounds/sums.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <string_view>
#include <unordered_map>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "tensor/gemm.hpp"
#include "tensor/matrix_view.hpp"
#include "tensor/strided.hpp"

namespace goldshard::bounds {
namespace {

// What the rules need to know of the terms of one sum. Each field is a sum over them.
struct Terms {
  double value = 0;
  double magnitude = 0;
  double squares = 0;
  // Their errors. Then the standard deviations, with signs: as if all were too large by the same
  // share, and as if what a row shares moved all one way.
  Number errors = {};
  double if_scaled = 0;
  double if_shifted = 0;
  // Not a sum: the largest running total.
  double peak = 0;
};

// The arrays in which a `Product` keeps those.
namespace of {
enum Array : std::int64_t {
  value,
  magnitude,
  squares,
  worst,
  variance,
  in_row,
  in_all,
  if_scaled,
  if_shifted,
  peak,
  count
};
}

// Calls `use(first, count, elements)` for runs of rows of the ordinary f64 product of a and b,
// while they are in cache.
template <class Use>
void for_each_run(const Tensor& a, const Tensor& b, Use use) {
  const std::int64_t rows = a.size(-2);
  const std::int64_t columns = b.size(-1);
  if (a.numel() == 0 || columns == 0) return;
  const Tensor transposed = goldshard::transpose(b);
  const std::int64_t at_once = std::max<std::int64_t>((1 << 15) / columns, 96);
  const std::int64_t runs = ceil_div(rows, at_once);
  parallel_for(a.numel() / a.size(-1) / rows * runs, 1, [&](Range one) {
    const std::int64_t batch = one.begin / runs;
    const Range own{one.begin % runs * at_once, std::min((one.begin % runs + 1) * at_once, rows)};
    const Scratch<double> product(own.size() * columns);
    eigen_gemm(MatrixView(a, batch, own).in_place<double>(0),
               MatrixView(transposed, batch, {0, columns}).in_place<double>(0), a.size(-1),
               product.data());
    use((batch * rows + own.begin) * columns, own.size() * columns, product.data());
  });
}

double signed_stddev(const Number& x) {
  return std::copysign(std::sqrt(x.variance), x.value);
}

// In the worst case n terms cost n - 1 roundings of their total magnitude. But roundings of either
// sign mostly cancel, and a few times the root of n holds (Higham and Mary 2019).
double summing_unit(double count, Rounding by) {
  return by.unit * std::min(count, 4 * std::sqrt(count));
}

// The sum is one of `sums` in its tensor.
Number total_of(const Terms& terms, double count, double sums, Rounding by = accumulation) {
  Number total = terms.errors;
  total.value = terms.value;
  total.worst += summing_unit(count, by) * terms.magnitude;

  // Errors cancel no better than they would with those signs. By chance alone, such a sum stays
  // within three standard deviations.
  const double signed_sum = std::max(std::abs(terms.if_scaled), std::abs(terms.if_shifted));
  const double excess = signed_sum * signed_sum - 9 * total.variance;
  const double common = excess * total.in_all / total.variance;
  total.in_all += excess > 0 ? common : 0;
  total.variance += excess > 0 ? excess : 0;
  total.in_row += excess > 0 ? excess : 0;

  // Each step rounds the running total: a straight line to its peak, and a random walk about that.
  const double step = by.unit * by.unit / 3;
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

// Once a large term is in the running total, each small one may lose half of that term's last
// place, and those of one sign and size all lose it the same way. The total of all terms need not
// show this, since a kernel may keep several. Weighted by their sizes, the terms' mean size is that
// of the large ones. Unless a few terms outweigh the rest, the variance already allows for more.
Number with_absorption(Number total, const Terms& terms, double count) {
  const double large = terms.magnitude > 0 ? terms.squares / terms.magnitude : 0;
  const double others = terms.magnitude > large ? terms.magnitude - large : 0;
  const double lost = std::min(count * storing(DType::f32).unit * large, others);
  const double excess = lost * lost / 9 - (total.variance - terms.errors.variance);
  total.worst += lost > 0 ? lost : 0;
  total.variance += excess > 0 ? excess : 0;
  total.in_all += excess > 0 ? excess : 0;
  return total;
}

// A sum whose terms come one by one, and are also added in that order in `dtype`.
struct RunningSum {
  DType dtype;
  Terms terms = {};
  float in_order = 0;

  void add(const Number& term, bool is_along_a_row) {
    terms.value += term.value;
    terms.magnitude += std::abs(term.value) + term.worst;
    terms.squares += term.value * term.value + term.variance;
    terms.errors.worst += term.worst;
    terms.errors.variance += term.variance;
    terms.errors.in_all += term.in_all;
    terms.if_scaled += signed_stddev(term);
    if (is_along_a_row) terms.if_shifted += std::sqrt(term.in_row);
    if (!is_along_a_row) terms.errors.in_row += term.in_row;
    terms.peak = std::max(terms.peak, std::abs(terms.value));
    in_order += static_cast<float>(term.value);
    if (dtype == DType::f8e4m3) in_order = widen(round_to<E4M3>(in_order));
    if (dtype == DType::f8e5m2) in_order = widen(round_to<E5M2>(in_order));
    if (dtype == DType::bf16) in_order = widen(round_to<BFloat16>(in_order));
    if (dtype == DType::f16) in_order = widen(round_to<Half>(in_order));
  }

  // Terms that differ by less than the total's last place all round the same way. How much that
  // costs is known only by trying.
  [[nodiscard]] Number total(double count, double sums) const {
    const Number plain =
        total_of(terms, count, sums, size_of(dtype) > 2 ? accumulation : storing(dtype));
    const double tried = std::isfinite(in_order) ? std::abs(in_order - terms.value) : 0;
    Number total = leaning(plain, 2 * tried);
    total.worst = std::max(plain.worst, terms.errors.worst + 2 * tried);
    return total;
  }
};

}  // namespace

Bounded sum(const Bounded& x, int axis, DType accumulator) {
  const Shape& shape = x.shape();
  if (axis < 0) axis += static_cast<int>(shape.size());
  const std::int64_t count = shape[axis];
  const std::int64_t stride = numel({shape.begin() + axis + 1, shape.end()});
  const Shape result = without_axis(shape, axis);
  std::vector<RunningSum> sums(numel(result), {accumulator});
  // Neighbouring sums of columns go together, so that memory is read in runs.
  const std::int64_t grain = stride > 1 ? 256 : 1 + elementwise_grain / (count + 1);
  parallel_for(std::ssize(sums), grain, [&, all = x.numbers()](Range range) {
    for (std::int64_t first = range.begin; first < range.end;) {
      const std::int64_t run = std::min(range.end - first, stride - first % stride);
      const std::int64_t start = first / stride * count * stride + first % stride;
      if (stride == 1) {
        RunningSum own{accumulator};
        for (std::int64_t k = 0; k < count; ++k) own.add(all[start + k], true);
        sums[first] = own;
      }
      for (std::int64_t k = 0; stride > 1 && k < count; ++k) {
        for (std::int64_t i = 0; i < run; ++i)
          sums[first + i].add(all[start + k * stride + i], false);
      }
      first += run;
    }
  });
  return {result, [&, among = OneOfBlocks::elements(result)](std::int64_t i) {
            return sums[i].total(static_cast<double>(count), among);
          }};
}

Bounded scatter_sum(const Bounded& terms, const Tensor& targets, const Shape& shape,
                    DType accumulator) {
  if (targets.numel() != numel(terms.shape())) refuse("scatter_sum: each term needs a target");
  std::vector<RunningSum> sums(numel(shape), {accumulator});
  std::vector<double> counts(sums.size());
  const Bounded::Numbers all = terms.numbers();
  for (std::int64_t i = 0; const std::int64_t target : targets.to_vector<std::int64_t>()) {
    const Number term = all[i++];
    if (target < 0 || (term.value == 0 && term.worst == 0)) continue;
    sums.at(target).add(term, false);
    ++counts[target];
  }
  return {shape, [&, among = OneOfBlocks::elements(shape)](std::int64_t i) {
            return sums[i].total(counts[i], among);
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
  const Tensor tall =
      b.size(-2) < b.size(-1) ? goldshard::transpose(b) : b;  // Either gives that norm.
  const Tensor gram = goldshard::matmul(goldshard::transpose(tall), tall);
  return minimum(share(row_totals(variances * variances), row_totals(variances)) +
                     share(total(gram * gram), total(b * b)),
                 1);
}

Product::Product(Shape shape, std::int64_t parts)
    : shape_(std::move(shape)), parts_(parts), terms_(of::count * numel(shape_)) {
  std::fill_n(terms_.data(), of::count * numel(shape_), 0.0);
}

void Product::add(const Bounded& a, const Bounded& b, std::int64_t first_row) {
  const Tensor x = a.value();
  const Tensor y = b.value();
  const std::int64_t width = y.size(-1);
  count_ += x.size(-1);
  const auto array = [&](of::Array which) {
    return terms_.data() + which * numel(shape_) + first_row * width;
  };
  // Adds left · right to each of those arrays, times a factor for each row.
  const auto gain = [&](const Tensor& left, const Tensor& right,
                        const std::map<of::Array, Tensor>& targets) {
    std::map<double*, std::vector<double>> factors;
    for (const auto& [which, factor] : targets)
      factors[array(which)] = broadcast_to(factor, with_size(x.shape(), -1, 1)).to_vector();
    for_each_run(left, right, [&](std::int64_t first, std::int64_t count, const double* amounts) {
      for (const auto& [totals, of_rows] : factors) {
        for (std::int64_t start = 0; start < count; start += width) {
          const double factor = of_rows[(first + start) / width];
          for (std::int64_t i = start; i < start + width; ++i)
            totals[first + i] += factor * amounts[i];
        }
      }
    });
  };
  const Tensor once = ones({});
  const auto largest = [](const Number& n) { return std::abs(n.value) + n.worst; };
  const auto mean_square = [](const Number& n) { return n.value * n.value + n.variance; };
  const auto with_sign = [](const Number& n) { return signed_stddev(n); };

  // In at least eight pieces in all, to see whether the running total rises above its end.
  const auto pieces = balanced_sizes(x.size(-1), static_cast<int>(ceil_div(8, parts_)));
  for (int piece = 0; piece < std::ssize(pieces); ++piece) {
    const Range k = range_of(pieces, piece);
    for_each_run(goldshard::slice(x, -1, k), goldshard::slice(y, -2, k),
                 [values = array(of::value), peaks = array(of::peak)](
                     std::int64_t first, std::int64_t count, const double* amounts) {
                   for (std::int64_t i = first; i < first + count; ++i) {
                     values[i] += amounts[i - first];
                     peaks[i] = std::max(peaks[i], std::abs(values[i]));
                   }
                 });
  }
  const Tensor largest_of_b = b.tensor(largest);
  gain(a.tensor(largest), largest_of_b, {{of::magnitude, once}});
  gain(a.tensor(mean_square), b.tensor(mean_square), {{of::squares, once}});

  if (!a.is_exact()) {
    const Tensor all = row_totals(a.variance());
    gain(a.worst(), largest_of_b, {{of::worst, once}});
    gain(a.variance(), y * y * copies_of_rows(y),
         {{of::variance, once},
          {of::in_row, share_of_one_direction(a.variance(), y)},
          {of::in_all, goldshard::select(greater(all, 0), row_totals(a.in_all()) / all, 0)}});
    gain(a.tensor(with_sign), y, {{of::if_scaled, once}});
    gain(goldshard::sqrt(a.in_row()), y, {{of::if_shifted, once}});
  }
  if (!b.is_exact()) {  // Every row meets these errors, so they are not followed in detail.
    gain(abs(x), b.worst(), {{of::worst, once}});
    gain(x * x, b.variance(), {{of::variance, once}, {of::in_all, once}});
    gain(x, b.tensor(with_sign), {{of::if_scaled, once}});
  }
}

// Tensor cores cut towards zero, so each term loses a share of the running total. Along the
// straight line that adds up. The walk about it has a mean whose variance is a twelfth of the
// squares.
Bounded Product::result() const {
  const auto count = static_cast<double>(count_);
  return {
      shape_, [=, all = terms_.data(), size = numel(shape_),
               sums = OneOfBlocks::elements(shape_)](std::int64_t i) {
        const auto at = [&](of::Array which) { return all[which * size + i]; };
        const Terms terms{
            at(of::value),     at(of::magnitude),
            at(of::squares),   {0, at(of::worst), at(of::variance), at(of::in_row), at(of::in_all)},
            at(of::if_scaled), at(of::if_shifted),
            at(of::peak)};
        const double cut = count * product_truncation.unit;
        Number total = total_of(terms, count, sums);
        total.variance += cut * cut * terms.squares / 12;
        total = leaning(total, cut * std::abs(terms.value) + count * product_truncation.floor);
        return with_absorption(total, terms, count);
      }};
}

Bounded matmul(const Bounded& a, const Bounded& b) {
  Product product(with_size(a.shape(), -1, b.shape().back()));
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
