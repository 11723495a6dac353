#include "judge/bounds/general.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "judge/bounds/rules.hpp"
#include "tensor/source.hpp"

namespace goldshard::bounds {
namespace {

using Function = Bounded (*)(const Bounded&);

// Its argument is rounded too, since kernels reduce or scale it first.
Bounded through_libm(double (*f)(double), const Bounded& x, Rounding more = {0}) {
  return x.map([=](const Number& n) { return rounded(rounded(monotonic(f, rounded(n))), more); });
}

template <double (*f)(double)>
Bounded libm(const Bounded& x) {
  return through_libm(f, x);
}

// As for tanh, a kernel may find these as the difference of two numbers near 1.
template <double (*f)(double)>
Bounded libm_near_one(const Bounded& x) {
  return through_libm(f, x, near_one);
}

double logistic(double x) {
  return 1 / (1 + std::exp(-x));
}

const std::map<std::string, Function>& functions() {
  static const std::map<std::string, Function> all{
      {"abs", [](const Bounded& x) { return with_errors(Bounded(abs(x.value())), x); }},
      {"acos", libm<::acos>},
      {"asin", libm<::asin>},
      {"atan", libm<::atan>},
      {"cos", cos},
      {"cosh", libm<::cosh>},
      {"erf", erf},
      {"erfc", libm_near_one<::erfc>},
      {"exp", exp},
      {"exp2", libm<::exp2>},
      {"expm1", libm_near_one<::expm1>},
      {"log", log},
      {"log10", libm<::log10>},
      {"log1p", libm_near_one<::log1p>},
      {"log2", libm<::log2>},
      {"rsqrt", [](const Bounded& x) { return inverse_root(x, 0); }},
      {"sigmoid", libm_near_one<logistic>},
      {"sin", sin},
      {"sinh", libm<::sinh>},
      {"sqrt", sqrt},
      {"square", square},
      {"tan", libm<::tan>},
      {"tanh", tanh}};
  return all;
}

Bounded transposed(const Bounded& x) {
  return x.viewed([](const Tensor& t) { return goldshard::transpose(t); });
}

// What each row shares, the whole shares in part.
Bounded with_rows_in_all(const Bounded& x) {
  const Shape& shape = x.shape();
  const double rows = shape.empty() ? 1 : OneOfBlocks::elements(without_axis(shape, -1));
  return x.map([=](Number n) {
    n.in_all = std::max(n.in_all, n.in_row / rows);
    return n;
  });
}

}  // namespace

Bounded function(const std::string& name, const Bounded& x) {
  if (!functions().contains(name)) refuse("there is no function ", excerpt(name));
  return functions().at(name)(x);
}

std::vector<std::string> function_names() {
  return names_in(functions());
}

// Kernels may take it as exp(exponent · log(base)).
Bounded power(const Bounded& base, const Bounded& exponent) {
  return zip(base, exponent, [](const Number& x, const Number& y) {
    const bool takes_negatives = y.value == std::round(y.value);
    const Number of_base = monotonic([&](double v) { return std::pow(v, y.value); }, x,
                                     takes_negatives ? -HUGE_VAL : 0);
    const double logarithm = x.value == 0 ? 0 : std::abs(std::log(std::abs(x.value)));
    const double slope = std::abs(of_base.value) * logarithm;
    return rounded(
        with_errors(of_base, through(0, y, slope, slope * std::exp(y.worst * logarithm))),
        {operation.unit * (2 + std::abs(y.value) * logarithm), operation.floor});
  });
}

// Where either may be the larger, so may either's error be the result's.
Bounded maximum(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](const Number& x, const Number& y) {
    const double gap = x.value - y.value;
    if (std::abs(gap) > reach(x) + reach(y)) return gap > 0 ? x : y;
    return Number{std::isnan(x.value) || gap > 0 ? x.value : y.value, std::max(x.worst, y.worst),
                  std::max(x.variance, y.variance), std::max(x.in_row, y.in_row),
                  std::max(x.in_all, y.in_all)};
  });
}

// The chance is Chernoff's bound. Within reach it counts as at least a twelfth, since the test of
// one element allows as few as 3.7 standard deviations.
Bounded exceeds(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](const Number& x, const Number& y) {
    const double value = x.value > y.value ? 1 : 0;
    const double gap = x.value - y.value;
    const Number both = with_errors(x, y);
    if (!(std::abs(gap) < reach(both))) return Number{value};
    return Number{value, 1, std::max(std::exp(-gap * gap / (2 * both.variance)) / 2, 1.0 / 12)};
  });
}

Bounded choose(const Bounded& condition, const Bounded& a, const Bounded& b) {
  Bounded chosen = select(not_equal(condition.value(), 0), a, b);
  if (condition.is_exact()) return chosen;
  const Bounded gaps = zip(a, b, [](const Number& x, const Number& y) {
    return Number{0, std::abs(x.value - y.value) + x.worst + y.worst};
  });
  return with_errors(chosen, zip(condition, gaps, [](const Number& chance, const Number& gap) {
                       return through(0, chance, gap.worst, gap.worst);
                     }));
}

Bounded written(const Bounded& x, DType dtype) {
  return is_float(dtype) ? stored(with_rows_in_all(x), dtype) : x;
}

Bounded copied(const Bounded& x, double sources) {
  return x.map([=](Number n) {
    n.in_all = std::max(n.in_all, n.variance / sources);
    return n;
  });
}

// Values that lie on the result's grid all lose the same part of the constant.
Bounded offset_by(const Bounded& x, const Bounded& constants, DType dtype) {
  if (!is_float(dtype) || size_of(dtype) > 2) return x;
  const bool is_one = numel(constants.shape()) == 1;
  const bool fills_rows = !is_one && constants.shape().back() == 1;
  return zip(x, constants, [=, unit = storing(dtype).unit](const Number& n, const Number& offset) {
    const double constant = std::isfinite(offset.value) ? offset.value : 0;
    const double last_place =
        2 * unit * std::bit_cast<double>(std::bit_cast<std::uint64_t>(n.value) & 0x7ffULL << 52);
    const double lost =
        last_place == 0 ? 0 : constant - last_place * std::nearbyint(constant / last_place);
    const double variance = lost * lost / 3;
    return with_errors(n, {0, 0, variance, fills_rows ? variance : 0, is_one ? variance : 0});
  });
}

// Tensor cores drop the other bits, so all errors lean one way.
Bounded as_tf32(const Bounded& x) {
  return x.map([](const Number& n) { return rounded(n, {0x1p-10, smallest_normal}); });
}

// `matmul` follows its left operand, so the right one's errors come from the transposed product.
Bounded product(const Bounded& a, const Bounded& b) {
  if (a.shape().size() < 2 || b.shape().size() < 2 ||
      with_size(with_size(a.shape(), -2, a.shape().back()), -1, b.shape().back()) != b.shape())
    refuse("product: cannot multiply ", a.shape(), " by ", b.shape());
  if (b.is_exact()) return matmul(a, b);
  const Bounded of_b = transposed(with_rows_in_all(matmul(transposed(b), transposed(exactly(a)))));
  return a.is_exact() ? of_b : with_errors(matmul(a, exactly(b)), of_b);
}

Bounded product_in_parts(const Bounded& a, const Bounded& b, DType dtype, double parts) {
  const Bounded whole = product(a, b);
  return with_errors(
      whole, with_cuts(exactly(whole), a.value(), b.value(), dtype).map([=](const Number& n) {
        return through(0, n, std::sqrt(parts), parts);
      }));
}

}  // namespace goldshard::bounds
