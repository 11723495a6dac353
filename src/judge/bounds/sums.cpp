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
#include "judge/bounds/rules.hpp"
#include "judge/bounds/terms.hpp"
#include "tensor/gemm.hpp"
#include "tensor/matrix_view.hpp"
#include "tensor/strided.hpp"

namespace goldshard::bounds {
namespace {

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

}  // namespace

Tensor row_totals(const Tensor& x) {
  return row_totals_of(x, std::identity());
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

// It is a mean over the terms. Understated errors give them other weights, which could raise it.
Tensor share_of_all(const Tensor& in_all, const Tensor& variances, const SumForm& form) {
  const Tensor totals = row_totals(variances) * (form.understates ? 2 : 1);
  return goldshard::select(greater(totals, 0), row_totals(in_all) / totals, 0);
}

// The largest eigenvalue of a covariance is at most its Frobenius norm.
Tensor share_of_one_direction(const Tensor& variances, const Tensor& b, const SumForm& form) {
  const auto share = [](const Tensor& of_squares, const Tensor& trace) {
    return goldshard::select(greater(trace, 0), goldshard::sqrt(of_squares) / trace, 1);
  };
  const auto squares = [](const Tensor& x) {
    return row_totals_of(x, [](double v) { return v * v; });
  };
  const auto all_squares = [&](const Tensor& x) {
    return row_totals(goldshard::transpose(squares(x)));
  };
  const Tensor of_terms = share(squares(variances), row_totals(variances));
  if (form.understates)  // With b's variance in all directions alike.
    return minimum(of_terms + 1 / std::sqrt(std::max<double>(static_cast<double>(b.size(-1)), 1)),
                   1);
  const Tensor tall =
      b.size(-2) < b.size(-1) ? goldshard::transpose(b) : b;  // Either gives that norm.
  const Tensor gram = plain_product(goldshard::transpose(tall), tall);
  return minimum(of_terms + share(all_squares(gram), all_squares(b)), 1);
}

Tensor plain_product(const Tensor& a, const Tensor& b) {
  const Fresh<double> out = allocate<double>(with_size(a.shape(), -1, b.size(-1)));
  std::fill_n(out.data, out.tensor.numel(), 0.0);
  add_product(a, b, out.data);
  return out.tensor;
}

Factor::Factor(const Tensor& exact)
    : Factor(Bounded(goldshard::is_transposed(exact) ? goldshard::transpose(exact) : exact),
             goldshard::is_transposed(exact)) {}

Tensor Factor::operator()(const Tensor& like_held) const {
  return is_transposed ? goldshard::transpose(like_held) : like_held;
}

Product::Product(Shape shape, std::int64_t blocks, const SumForm& form)
    : shape_(std::move(shape)),
      blocks_(blocks),
      form_(form),
      terms_(cleared(of::term_arrays * numel(shape_))) {}

void Product::add(const Factor& left, const Factor& right, std::int64_t first_row) {
  const Bounded& a = left.held;
  const Bounded& b = right.held;
  const Tensor x = left(a.value());
  const Tensor y = right(b.value());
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
  // Magnitudes serve only for absorption. Where that is under 1% of the variance of the factors'
  // roundings, their bound by the squares will do.
  if (count_ == x.size(-1))
    has_magnitudes_ = static_cast<double>(count_ * blocks_) * 0x1p-24 > form_.rounding.unit / 5;
  const bool is_full = !form_.understates;
  const Tensor largest_of_b =
      (is_full && has_magnitudes_) || !a.is_exact() ? right(b.tensor(largest)) : Tensor();
  if (is_full && has_magnitudes_)
    add_product(left(a.tensor(largest)), largest_of_b, array(terms_, of::magnitude));
  if (is_full)
    add_product(left(a.tensor(mean_square)), right(b.tensor(mean_square)),
                array(terms_, of::squares));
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
    const Tensor variances = left(a.variance());
    const Tensor variance = plain_product(
        variances, is_full ? y * y * copies_of_rows(y) : right(b.value() * b.value()));
    add_share(of::variance, variance, all);
    add_share(of::in_row, variance, share_of_one_direction(variances, y, form_));
    add_share(of::in_all, variance, share_of_all(left(a.in_all()), variances, form_));
    add_product(left(a.worst()), largest_of_b, array(errors_, of::worst));
    if (is_full) add_product(left(a.tensor(with_sign)), y, array(errors_, of::if_scaled));
    const auto of_row = [](const Number& n) { return std::sqrt(n.in_row); };
    if (is_full && !left.is_transposed && a.may_share_in_rows())
      add_product(a.tensor(of_row), y, array(errors_, of::if_shifted));
  }
  if (!b.is_exact()) {  // Every row meets these errors, so they are not followed in detail.
    const Tensor variance = plain_product(left(a.value() * a.value()), right(b.variance()));
    add_share(of::variance, variance, all);
    add_share(of::in_all, variance, all);
    add_product(left(abs(a.value())), right(b.worst()), array(errors_, of::worst));
    if (is_full) add_product(x, right(b.tensor(with_sign)), array(errors_, of::if_scaled));
  }
}

// Tensor cores cut towards zero, so each term loses a share of the running total. Along the
// straight line that adds up. The walk about it has a mean whose variance is a twelfth of the
// squares.
Bounded Product::result() const {
  const auto count = static_cast<double>(count_);
  const std::int64_t size = numel(shape_);
  const auto with_errors_of = [&, sums = OneOfBlocks::elements(shape_)](auto error) {
    return Bounded(shape_, [=, form = form_, all = terms_.data(),
                            unknown = has_magnitudes_ ? 0 : count](std::int64_t i) {
      const double squares = all[of::squares * size + i];
      const double magnitude = all[of::magnitude * size + i] + std::sqrt(times(unknown, squares));
      // No running total exceeds the magnitude.
      const Terms terms{all[of::value * size + i],
                        at_least(magnitude, all[of::peak * size + i]),
                        squares,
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

Bounded matmul(const Factor& a, const Factor& b, const SumForm& form) {
  Product product(with_size(a(a.held.value()).shape(), -1, b(b.held.value()).size(-1)), 1, form);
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
  Tensor values = zeros({}, DType::f64);
  Tensor magnitude = values;
  for (const Bounded& part : parts) {
    values = values + part.value();
    magnitude =
        magnitude + part.tensor([](const Number& n) { return std::abs(n.value) + n.worst; });
  }
  Bounded total(values);
  for (const Bounded& part : parts) total = part.is_exact() ? total : with_errors(total, part);
  const auto additions = static_cast<double>(parts.size() - 1);
  return with_errors(total, stored(Bounded(magnitude), dtype).carried([=](const Number& n) {
    return Number{0, additions * n.worst, additions * n.variance, 0, additions * n.in_all};
  }));
}

}  // namespace goldshard::bounds
