#include "judge/bounds/sums.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>
#include <unordered_map>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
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
enum Term : std::int64_t { value, magnitude, squares, peak, term_arrays };
enum Error : std::int64_t { worst, variance, in_row, in_all, if_scaled, if_shifted, error_arrays };
}  // namespace of

Scratch<double> cleared(std::int64_t count) {
  Scratch<double> memory(count);
  std::fill_n(memory.data(), count, 0.0);
  return memory;
}

// Adds the f64 product of a and b to `totals`, in `pieces` along the summed axis. After each, it
// calls `done` with a range of elements that are still in cache.
void add_product(const Tensor& a, const Tensor& b, double* totals, int pieces = 1,
                 const std::function<void(Range)>& done = {}) {
  const std::int64_t rows = a.size(-2);
  const std::int64_t columns = b.size(-1);
  if (a.numel() == 0 || columns == 0) return;
  const Tensor transposed = goldshard::transpose(b);
  const std::int64_t runs = ceil_div(rows, std::max<std::int64_t>((1 << 15) / columns, 256));
  parallel_for(a.numel() / a.size(-1) / rows * runs, 1, [&](Range one) {
    const std::int64_t batch = one.begin / runs;
    const Range own =
        balanced_range(rows, static_cast<int>(runs), static_cast<int>(one.begin % runs));
    const MatrixView left(a, batch, own);
    const MatrixView right(transposed, batch, {0, columns});
    const Range elements{(batch * rows + own.begin) * columns, (batch * rows + own.end) * columns};
    for (int piece = 0; piece < pieces; ++piece) {
      const Range depth = balanced_range(a.size(-1), pieces, piece);
      for (std::int64_t k = depth.begin; k < depth.end; k += gemm_depth) {
        gemm_kernels().front().run_f64({left.in_place<double>(k), right.in_place<double>(k),
                                        std::min(gemm_depth, depth.end - k),
                                        totals + elements.begin});
      }
      if (done) done(elements);
    }
  });
}

template <class Term>
Tensor row_totals_of(const Tensor& x, Term term) {
  const std::int64_t width = x.size(-1);
  const Fresh<double> out = allocate<double>(with_size(x.shape(), -1, 1));
  const std::int64_t rows = out.tensor.numel();
  const bool by_columns = x.ndim() == 2 && is_transposed(x);
  const Tensor held = contiguous(by_columns ? goldshard::transpose(x) : x);
  const double* all = data_of<double>(held);
  std::fill_n(out.data, rows, 0.0);
  for (std::int64_t k = 0; by_columns && k < width; ++k)
    for_each_index({0, rows},
                   [=, to = out.data](std::int64_t i) { to[i] += term(all[k * rows + i]); });
  for (std::int64_t row = 0; !by_columns && row < rows; ++row) {
    out.data[row] = totals_of<1, 0>(
        width, [=](std::int64_t i) { return std::array{term(all[row * width + i])}; })[0];
  }
  return out.tensor;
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
Number total_of(const Terms& terms, double count, double sums) {
  const Rounding by = accumulation;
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

// With `factors` in each term that may be rounded. Equal factors round alike, and then their errors
// add up as the result does. Parts that share a sign add up to the result too. The rest of them
// cancels, and has the size of the running total.
Number in_form(Number total, const Terms& terms, double count, double factors,
               const SumForm& form) {
  const double result = terms.value * terms.value;
  const double part = std::max(terms.squares, terms.peak * terms.peak);
  // A running total's mean square is a third of the final one's.
  const double additions =
      static_cast<double>(form.parts - 1) + (form.has_narrow_total ? count / 3 : 0);
  const double sizes = factors * (terms.squares + result / 2) + additions * (result + part);
  const double variance = (form.rounding.unit * form.rounding.unit * sizes +
                           form.rounding.floor * form.rounding.floor * 2 * additions +
                           form.cut * form.cut * 2 * std::max(terms.squares, result)) /
                          3;
  total.variance += variance;
  total.worst += 8 * std::sqrt(variance);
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

// A sum whose terms come one by one, and are also added in that order in f32.
struct RunningSum {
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
  }

  // Terms that differ by less than the total's last place all round the same way. How much that
  // costs is known only by trying.
  [[nodiscard]] Number total(double count, double sums, const SumForm& form) const {
    const Number plain = total_of(terms, count, sums);
    const double tried = std::isfinite(in_order) ? std::abs(in_order - terms.value) : 0;
    Number total = leaning(plain, 2 * tried);
    total.worst = std::max(plain.worst, terms.errors.worst + 2 * tried);
    return count == 0 ? total : in_form(total, terms, count, 0, form);
  }
};

}  // namespace

Bounded sum(const Bounded& x, int axis, const SumForm& form) {
  const Shape& shape = x.shape();
  if (axis < 0) axis += static_cast<int>(shape.size());
  const std::int64_t count = shape[axis];
  const std::int64_t stride = numel({shape.begin() + axis + 1, shape.end()});
  const Shape result = without_axis(shape, axis);
  std::vector<RunningSum> sums(numel(result));
  // Neighbouring sums of columns go together, so that memory is read in runs.
  const std::int64_t grain = stride > 1 ? 256 : 1 + elementwise_grain / (count + 1);
  parallel_for(std::ssize(sums), grain, [&, all = x.numbers()](Range range) {
    for (std::int64_t first = range.begin; first < range.end;) {
      const std::int64_t run = std::min(range.end - first, stride - first % stride);
      const std::int64_t start = first / stride * count * stride + first % stride;
      if (stride == 1) {
        RunningSum own;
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
            return sums[i].total(static_cast<double>(count), among, form);
          }};
}

Bounded scatter_sum(const Bounded& terms, const Tensor& targets, const Shape& shape,
                    const SumForm& form) {
  if (targets.numel() != numel(terms.shape())) refuse("scatter_sum: each term needs a target");
  std::vector<RunningSum> sums(numel(shape));
  std::vector<double> counts(sums.size());
  const Bounded::Numbers all = terms.numbers();
  for (std::int64_t i = 0; const std::int64_t target : targets.to_vector<std::int64_t>()) {
    const Number term = all[i++];
    if (target < 0 || (term.value == 0 && term.worst == 0)) continue;
    sums.at(target).add(term, false);
    ++counts[target];
  }
  return {shape, [&, among = OneOfBlocks::elements(shape)](std::int64_t i) {
            return sums[i].total(counts[i], among, form);
          }};
}

Tensor row_totals(const Tensor& x) {
  return row_totals_of(x, std::identity());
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
    std::unordered_map<std::string_view, double> seen(b.size(-2));
    std::vector<const double*> counts;
    for (std::int64_t row = first; row < first + b.size(-2); ++row)
      counts.push_back(&++seen[bytes_of(row)]);
    for (std::int64_t row = first; const double* each : counts) copies[row++] = *each;
  }
  return {with_size(b.shape(), -1, 1), copies, DType::f64};
}

// The largest eigenvalue of a covariance is at most its Frobenius norm.
Tensor share_of_one_direction(const Tensor& variances, const Tensor& b) {
  const auto share = [](const Tensor& of_squares, const Tensor& trace) {
    return goldshard::select(greater(trace, 0), goldshard::sqrt(of_squares) / trace, 1);
  };
  const auto squares = [](const Tensor& x) {
    return row_totals_of(x, [](double v) { return v * v; });
  };
  const auto all_squares = [&](const Tensor& x) {
    return row_totals(goldshard::transpose(squares(x)));
  };
  const Tensor tall =
      b.size(-2) < b.size(-1) ? goldshard::transpose(b) : b;  // Either gives that norm.
  const Tensor gram = plain_product(goldshard::transpose(tall), tall);
  return minimum(
      share(squares(variances), row_totals(variances)) + share(all_squares(gram), all_squares(b)),
      1);
}

Tensor plain_product(const Tensor& a, const Tensor& b) {
  const Fresh<double> out = allocate<double>(with_size(a.shape(), -1, b.size(-1)));
  std::fill_n(out.data, out.tensor.numel(), 0.0);
  add_product(a, b, out.data);
  return out.tensor;
}

Product::Product(Shape shape, std::int64_t blocks, const SumForm& form)
    : shape_(std::move(shape)),
      blocks_(blocks),
      form_(form),
      terms_(cleared(of::term_arrays * numel(shape_))) {}

void Product::add(const Bounded& a, const Bounded& b, std::int64_t first_row,
                  bool is_a_transposed) {
  const auto left = [=](const Tensor& t) { return is_a_transposed ? goldshard::transpose(t) : t; };
  const Tensor x = left(a.value());
  const Tensor y = b.value();
  const std::int64_t width = y.size(-1);
  count_ += x.size(-1);
  const auto array = [&](const Scratch<double>& memory, std::int64_t which) {
    return memory.data() + which * numel(shape_) + first_row * width;
  };
  const auto largest = [](const Number& n) { return std::abs(n.value) + n.worst; };
  // A subnormal factor is rounded as coarsely as the least normal one.
  const double least = form_.rounding.unit == 0 ? 0 : form_.rounding.floor / form_.rounding.unit;
  const auto mean_square = [least](const Number& n) {
    return n.value * n.value + n.variance + least * least;
  };
  const auto with_sign = [](const Number& n) { return signed_stddev(n); };

  // In eight pieces in all, to see whether the running total rises above its end. Within 64 terms,
  // that is lost beside the rounding of 16-bit factors.
  const bool is_coarse = form_.rounding.unit > operation.unit && form_.parts == 1;
  const std::int64_t pieces =
      std::min(ceil_div(8, blocks_), ceil_div(x.size(-1), is_coarse ? 64 : 1));
  double* values = array(terms_, of::value);
  double* peaks = array(terms_, of::peak);
  add_product(x, y, values, static_cast<int>(pieces), [=](Range done) {
    for_each_index(done, [=](std::int64_t i) {
      const double size = std::abs(values[i]);
      peaks[i] = peaks[i] < size ? size : peaks[i];
    });
  });
  const Tensor largest_of_b = b.tensor(largest);
  add_product(left(a.tensor(largest)), largest_of_b, array(terms_, of::magnitude));
  add_product(left(a.tensor(mean_square)), b.tensor(mean_square), array(terms_, of::squares));
  if (a.is_exact() && b.is_exact()) return;

  if (errors_.data() == nullptr) errors_ = cleared(of::error_arrays * numel(shape_));
  // Adds `amounts` to one of the arrays, times a factor for each row.
  const auto add_share = [&](of::Error which, const Tensor& amounts, const Tensor& factors) {
    const std::vector<double> of_rows =
        broadcast_to(factors, with_size(x.shape(), -1, 1)).to_vector();
    for (std::int64_t row = 0; row < std::ssize(of_rows); ++row) {
      for_each_index({row * width, (row + 1) * width},
                     [to = array(errors_, which), from = data_of<double>(amounts),
                      factor = of_rows[row]](std::int64_t i) { to[i] += factor * from[i]; });
    }
  };
  const Tensor all = ones({}, DType::f64);
  if (!a.is_exact()) {
    const Tensor of_rows = row_totals(left(a.variance()));
    const Tensor variance = plain_product(left(a.variance()), y * y * copies_of_rows(y));
    add_share(of::variance, variance, all);
    add_share(of::in_row, variance, share_of_one_direction(left(a.variance()), y));
    add_share(of::in_all, variance,
              goldshard::select(greater(of_rows, 0), row_totals(left(a.in_all())) / of_rows, 0));
    add_product(left(a.worst()), largest_of_b, array(errors_, of::worst));
    add_product(left(a.tensor(with_sign)), y, array(errors_, of::if_scaled));
    const auto of_row = [](const Number& n) { return std::sqrt(n.in_row); };
    if (!is_a_transposed) add_product(a.tensor(of_row), y, array(errors_, of::if_shifted));
  }
  if (!b.is_exact()) {  // Every row meets these errors, so they are not followed in detail.
    const Tensor variance = plain_product(x * x, b.variance());
    add_share(of::variance, variance, all);
    add_share(of::in_all, variance, all);
    add_product(abs(x), b.worst(), array(errors_, of::worst));
    add_product(x, b.tensor(with_sign), array(errors_, of::if_scaled));
  }
}

// Tensor cores cut towards zero, so each term loses a share of the running total. Along the
// straight line that adds up. The walk about it has a mean whose variance is a twelfth of the
// squares.
Bounded Product::result() const {
  const auto count = static_cast<double>(count_);
  const std::int64_t size = numel(shape_);
  const auto with_errors_of = [&, sums = OneOfBlocks::elements(shape_)](auto error) {
    return Bounded(shape_, [=, form = form_, all = terms_.data()](std::int64_t i) {
      const Terms terms{all[of::value * size + i],
                        all[of::magnitude * size + i],
                        all[of::squares * size + i],
                        {0, error(of::worst, i), error(of::variance, i), error(of::in_row, i),
                         error(of::in_all, i)},
                        error(of::if_scaled, i),
                        error(of::if_shifted, i),
                        all[of::peak * size + i]};
      const double cut = count * product_truncation.unit;
      Number total = total_of(terms, count, sums);
      total.variance += cut * cut * terms.squares / 12;
      total = leaning(total, cut * std::abs(terms.value) + count * product_truncation.floor);
      return in_form(with_absorption(total, terms, count), terms, count, 2, form);
    });
  };
  const double* errors = errors_.data();
  if (errors == nullptr) return with_errors_of([](of::Error, std::int64_t) { return 0.0; });
  return with_errors_of([=](of::Error which, std::int64_t i) { return errors[which * size + i]; });
}

Bounded matmul(const Bounded& a, const Bounded& b, const SumForm& form) {
  Product product(with_size(a.shape(), -1, b.shape().back()), 1, form);
  product.add(a, b);
  return product.result();
}

// Parts that share a sign add up to the result. The rest of them cancels, and however many parts
// there are, its roundings have the size of one rounding of the root of the terms' squares.
Bounded with_cuts(const Bounded& product, const Tensor& a, const Tensor& b, DType dtype) {
  const std::vector<double> squares = plain_product(a * a, b * b).to_vector();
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
