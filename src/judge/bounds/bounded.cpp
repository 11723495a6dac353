#include "judge/bounds/bounded.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "judge/bounds/exponential.hpp"
#include "judge/bounds/rules.hpp"

namespace goldshard::bounds {
namespace {

thread_local double blocks_in_the_whole = 1;

// Nothing writes here, so the system backs all of it with one page, which stays in cache.
std::array<double, 1 << 21> shared_zeros;

Tensor no_errors(const Shape& shape) {
  if (numel(shape) > std::ssize(shared_zeros)) return contiguous(zeros(shape, DType::f64));
  const std::shared_ptr<const std::byte> unowned(
      std::shared_ptr<void>(), reinterpret_cast<const std::byte*>(shared_zeros.data()));
  return Strided{unowned, DType::f64, shape, row_major_strides(shape)}.into_tensor();
}

// One array of zeros stands for all four kinds of error, which is how `has_only_values` knows.
Bounded without_errors(const Tensor& values) {
  const Tensor none = no_errors(values.shape());
  return Bounded({values, none, none, none, none});
}

bool has_only_values(const Bounded::Fields& x) {
  return std::all_of(x.begin() + 2, x.end(), [&](const Tensor& errors) {
    return data_of<double>(errors) == data_of<double>(x[1]);
  });
}

Number product_of(const Number& x, const Number& y) {
  return with_errors(
      amplified(x.value * y.value, x, y.value * y.value + y.variance, std::abs(y.value) + y.worst),
      through(0, y, x.value, std::abs(x.value)));
}

// A step that rounds its result as an f32 operation.
template <class F>
Bounded step(const Bounded& x, F f) {
  return x.carried(f).rounded();
}

// Kernels take 2 to the power of a rounded x · log2(e). `slope(x, exp(x), by)` is that of the chord
// from x to x + by.
template <class Slope>
Bounded exp_with(const Bounded& x, Slope slope) {
  return step(x.rounded(), [slope](const Number& power) {
    // exp(-1e4) is 0 too, and its errors are no NaN.
    const double at = power.value == -HUGE_VAL ? -1e4 : power.value;
    const double value = exponential(at);
    return through(value, power, slope(at, value, reach(power)), slope(at, value, power.worst));
  });
}

}  // namespace

Bounded::Bounded(const Tensor& exact) : Bounded(without_errors(cast(exact, DType::f64))) {}

Bounded::Bounded(double constant)
    : Bounded({}, [=](std::int64_t) {
        const double off = std::abs(constant - static_cast<float>(constant));
        return Number{constant, off, off * off, off * off, off * off};
      }) {}

Bounded::Bounded(const Fields& fields)
    : fields_{contiguous(fields[0]), contiguous(fields[1]), contiguous(fields[2]),
              contiguous(fields[3]), contiguous(fields[4])} {}

Bounded::Fields Bounded::fresh_fields(const Shape& shape, bool shares_in_rows) {
  const auto fresh = [&] { return uninitialized(shape, DType::f64); };
  return {fresh(), fresh(), fresh(), shares_in_rows ? fresh() : no_errors(shape), fresh()};
}

Bounded::Numbers Bounded::numbers() const {
  Numbers all{.due = due_};
  std::transform(fields_.begin(), fields_.end(), all.fields.begin(),
                 [](const Tensor& x) { return data_of<double>(x); });
  return all;
}

bool Bounded::is_exact() const {
  if (due_ != Roundings()) return false;
  const double* worst = data_of<double>(fields_[1]);
  return has_only_values(fields_) ||
         std::all_of(worst, worst + numel(shape()), [](double each) { return each == 0; });
}

bool Bounded::may_share_in_rows() const {
  return data_of<double>(fields_[3]) != shared_zeros.data();
}

Bounded Bounded::settled() const {
  return due_ == Roundings() ? *this : carried(std::identity());
}

std::vector<Tensor> Bounded::fields() const {
  const Fields all = settled().fields_;
  return {all.begin(), all.end()};
}

Tensor Bounded::worst() const {
  return due_ == Roundings() ? fields_[1] : tensor([](const Number& n) { return n.worst; });
}

Tensor Bounded::variance() const {
  return due_ == Roundings() ? fields_[2] : tensor([](const Number& n) { return n.variance; });
}

Tensor Bounded::in_all() const {
  return due_ == Roundings() ? fields_[4] : tensor([](const Number& n) { return n.in_all; });
}

Bounded Bounded::rounded(Rounding by, double alike) const {
  Bounded later = *this;
  later.due_ = due_.then(Roundings::one(by, alike));
  return later;
}

Bounded Bounded::with_value(const Tensor& value) const {
  Bounded other = *this;
  other.fields_[0] = contiguous(value);
  return other;
}

Bounded Bounded::viewed(const std::function<Tensor(const Tensor&)>& view) const {
  Bounded moved = without_errors(contiguous(view(value())));
  moved.due_ = due_;
  for (std::size_t i = 1; i < fields_.size() && !has_only_values(fields_); ++i) {
    if (data_of<double>(fields_[i]) != shared_zeros.data())
      moved.fields_[i] = contiguous(view(fields_[i]));
  }
  return moved;
}

OneOfBlocks::OneOfBlocks(double count) : outer_(std::exchange(blocks_in_the_whole, count)) {}

OneOfBlocks::~OneOfBlocks() {
  blocks_in_the_whole = outer_;
}

double OneOfBlocks::elements(const Shape& shape) {
  return blocks_in_the_whole * static_cast<double>(numel(shape));
}

Bounded shared(const Bounded& x, const Shape& shape) {
  const Shape& own = x.shape();
  if (own == shape || x.is_exact()) return x;
  const bool fills_rows = own.empty() || own.back() < shape.back();
  double sources = own.empty() ? 1 : OneOfBlocks::elements(own);
  if (own.size() > 1 && numel(without_axis(own, -1)) < numel(without_axis(shape, -1)))
    sources /= static_cast<double>(*std::max_element(own.begin(), own.end() - 1));
  const auto among_all = [share = 1 / sources](Number n) {
    n.in_all = std::max(n.in_all, n.variance * share);
    return n;
  };
  if (!fills_rows) return x.carried(among_all);
  return x.map([=](Number n) {
    n.in_row = n.variance;
    return among_all(n);
  });
}

Bounded broadcast(const Bounded& x, const Shape& shape) {
  if (x.shape() == shape) return x;
  return shared(x, shape).viewed([&](const Tensor& t) { return broadcast_to(t, shape); });
}

// A few thousand values tell it well enough.
double chance_of_equals(const Tensor& x, DType dtype) {
  if (!is_float(dtype) || size_of(dtype) > 2) return 1;
  constexpr std::int64_t enough = 2048;
  const std::int64_t count = x.numel();
  const std::int64_t stride = count / enough | 1;
  // By their bits. Clearing only those that were met is much quicker than clearing all.
  thread_local std::vector<std::uint16_t> counts(1 << 15);
  std::uint16_t* seen = counts.data();
  std::array<double, 2 * enough> sizes;
  std::int64_t sampled = 0;
  std::int64_t passes = 0;
  for (const double* values = data_of<double>(x); passes < stride && 2 * sampled < enough;
       ++passes) {
    for (std::int64_t i = passes; i < count && sampled < std::ssize(sizes); i += stride) {
      sizes[sampled] = std::abs(values[i]);
      sampled += sizes[sampled] > 0 && sizes[sampled] < HUGE_VAL ? 1 : 0;
    }
  }
  std::array<std::uint16_t, 2 * enough> met;
  visit_float(dtype, [&]<class T>(T) {
    for_each_index({0, sampled}, [from = sizes.data(), to = met.data()](std::int64_t i) {
      to[i] = static_cast<std::uint16_t>(bits_of(round_to<T>(from[i])));
    });
  });
  std::int64_t pairs = 0;
  for (std::int64_t i = 0; i < sampled; ++i) pairs += seen[met[i]]++;
  for (std::int64_t i = 0; i < sampled; ++i) seen[met[i]] = 0;
  if (sampled < 2) return 1;
  const double all = static_cast<double>(sampled * stride) / static_cast<double>(passes);
  const double share =
      static_cast<double>(2 * pairs) / static_cast<double>(sampled * (sampled - 1));
  return (1 + (all - 1) * share) / all;
}

Bounded stored(const Bounded& x, DType dtype) {
  return x.rounded(storing(dtype), chance_of_equals(x.value(), dtype));
}

Bounded stored_with_stddevs(const Bounded& x, DType dtype) {
  const auto roots = [](const Number& n) {
    const auto known = [](double error) { return error > 0 ? error : 0; };
    return Number{n.value, known(n.worst), std::sqrt(known(n.variance)), std::sqrt(known(n.in_row)),
                  std::sqrt(known(n.in_all))};
  };
  if (x.may_share_in_rows()) return stored(x, dtype).map(roots);
  return stored(x, dtype).carried([=](Number n) {
    n.in_row = 0;  // That saves a root.
    return roots(n);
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
  return Bounded(x.value());
}

Bounded error_of(const Bounded& x) {
  return x.carried([](const Number& n) { return with_errors({}, n); });
}

double largest_error(const Bounded& x) {
  return totals_of<0, 1>(numel(x.shape()), [all = x.numbers()](std::int64_t i) {
    const double size = std::abs(all[i].value);
    const double worst = all[i].worst + operation.unit * (size < HUGE_VAL ? size : 0);
    return std::array{worst < HUGE_VAL ? worst : HUGE_VAL};
  })[0];
}

Bounded with_errors(const Bounded& a, const Bounded& b) {
  return zip(a, b, [](const Number& x, const Number& y) { return with_errors(x, y); });
}

Bounded operator+(const Bounded& a, const Bounded& b) {
  if (a.is_exact() && b.is_exact()) return Bounded(a.value() + b.value()).rounded();
  const auto add = [](Number x, const Number& y) {
    x.value += y.value;
    return with_errors(x, y);
  };
  return zip(a, b, add).rounded();
}

Bounded operator-(const Bounded& a, const Bounded& b) {
  if (a.is_exact() && b.is_exact()) return Bounded(a.value() - b.value()).rounded();
  const auto subtract = [](Number x, const Number& y) {
    x.value -= y.value;
    return with_errors(x, y);
  };
  return zip(a, b, subtract).rounded();
}

Bounded operator-(const Bounded& x) {
  return x.with_value(-x.value());
}

Bounded operator*(const Bounded& a, const Bounded& b) {
  if (a.is_exact()) return b.is_exact() ? Bounded(a.value() * b.value()).rounded() : b * a;
  if (!b.is_exact())
    return zip(a, b, [](const Number& x, const Number& y) { return product_of(x, y); }).rounded();
  const auto scale = [](const Number& x, const Number& y) {
    return through(x.value * y.value, x, y.value, std::abs(y.value));
  };
  return zip(a, b, scale).rounded();
}

Bounded operator/(const Bounded& a, const Bounded& b) {
  const auto divide = [](const Number& x, const Number& y) {
    const double value = x.value / y.value;
    const auto over = [&](double by) {
      // At least 0. For a constant divisor, a comparison of doubles would not vectorize.
      const auto least = std::bit_cast<std::int64_t>(std::abs(y.value) - by);
      return 1 / std::bit_cast<double>(least & ~(least >> 63));
    };
    const Number both = with_errors(x, through(0, y, value, std::abs(value)));
    return through(value, both, over(reach(y)), over(y.worst));
  };
  return zip(a, b, divide).rounded();
}

Bounded select(const Tensor& condition, const Bounded& a, const Bounded& b) {
  const Shape shape = broadcast_shapes("formula", condition.shape(),
                                       broadcast_shapes("formula", a.shape(), b.shape()));
  if (all(condition)) return broadcast(a, shape);
  const Tensor flags = contiguous(broadcast_to(condition, shape));
  return zip(
      shape, a, b,
      [flag = data_of<std::uint8_t>(flags)](const Number& x, const Number& y, std::int64_t i) {
        const auto pick = [=](double yes, double no) { return flag[i] != 0 ? yes : no; };
        return Number{pick(x.value, y.value), pick(x.worst, y.worst), pick(x.variance, y.variance),
                      pick(x.in_row, y.in_row), pick(x.in_all, y.in_all)};
      });
}

Bounded square(const Bounded& x) {
  return step(x, [](const Number& n) {
    const double slope = 2 * std::abs(n.value);
    return through(n.value * n.value, n, slope + reach(n), slope + n.worst);
  });
}

Bounded sqrt(const Bounded& x) {
  return step(
      x, [](const Number& n) { return monotonic([](double v) { return std::sqrt(v); }, n, 0); });
}

Bounded exp(const Bounded& x) {
  const double worst = largest_error(x);
  if (worst < 0x1p-12) return exp_with(x, [](double, double value, double) { return value; });
  if (worst < 1)
    return exp_with(x, [](double, double value, double by) { return value * growth_over(by); });
  return exp_with(
      x, [](double at, double value, double by) { return (exponential(at + by) - value) / by; });
}

Bounded log(const Bounded& x) {
  return step(x, [](const Number& n) {
    if (!(n.worst < n.value / 16)) return monotonic([](double v) { return std::log(v); }, n, 0);
    // The steeper chord is that towards 0, and a short one has the slope of its middle.
    return through(std::log(n.value), n, 1 / (n.value - reach(n) / 2), 1 / (n.value - n.worst / 2));
  });
}

Bounded tanh(const Bounded& x) {
  if (largest_error(x) >= 1.0 / 16) {
    return step(x, [](const Number& n) {
      return rounded(monotonic([](double v) { return hyperbolic_tangent(v); }, n), near_one);
    });
  }
  return step(x, [](const Number& n) {
    const double value = hyperbolic_tangent(n.value);
    // By the addition theorem, with tanh(by) = by.
    const auto slope_over = [&](double by) {
      return (1 - value * value) / (1 - std::abs(value) * by);
    };
    return rounded(through(value, n, slope_over(reach(n)), slope_over(n.worst)), near_one);
  });
}

Bounded erf(const Bounded& x) {
  if (largest_error(x) >= 1.0 / 16) {
    return step(x, [](const Number& n) {
      return rounded(monotonic([](double v) { return std::erf(v); }, n), near_one);
    });
  }
  // As for `log`, the slope is that of the chord's middle: exp(-(size - by / 2)²).
  const Bounded slopes = x.carried([](const Number& n) {
    const double size = std::min(std::abs(n.value), 30.0);
    const double slope = 2 * std::numbers::inv_sqrtpi * exponential(-size * size);
    const auto slope_over = [&](double by) {
      const double rise = by * (size - by / 4);
      return slope * (1 + rise * growth_over(rise));
    };
    return rounded(through(0, n, slope_over(reach(n)), slope_over(n.worst)), near_one);
  });
  return slopes.with_value(x.tensor([](const Number& n) { return std::erf(n.value); })).rounded();
}

Bounded sin(const Bounded& x) {
  return step(x, [](const Number& n) { return through(std::sin(n.value), n, 1, 1); });
}

Bounded cos(const Bounded& x) {
  return step(x, [](const Number& n) { return through(std::cos(n.value), n, 1, 1); });
}

Bounded inverse_root(const Bounded& x, double least) {
  const auto root = [=](const Number& n) {
    return monotonic([](double v) { return 1 / std::sqrt(v); }, n, least);
  };
  return x.carried(root).rounded({2 * operation.unit, operation.floor});
}

Bounded transpose(const Bounded& x, int axis_a, int axis_b) {
  Bounded moved =
      x.viewed([=](const Tensor& t) { return goldshard::transpose(t, axis_a, axis_b); });
  const auto last = std::ssize(x.shape()) - 1;
  const bool keeps_rows = axis_a != -1 && axis_b != -1 && axis_a != last && axis_b != last;
  if (keeps_rows || !moved.may_share_in_rows()) return moved;
  return Bounded(
      {moved.value(), moved.worst(), moved.variance(), no_errors(moved.shape()), moved.in_all()});
}

Bounded reshape(const Bounded& x, const Shape& shape) {
  return x.viewed([&](const Tensor& t) { return goldshard::reshape(t, shape); });
}

Bounded slice(const Bounded& x, int axis, Range range) {
  return x.viewed([=](const Tensor& t) { return goldshard::slice(t, axis, range); });
}

Bounded concatenate(const std::vector<Bounded>& parts, int axis) {
  const bool round_alike = std::all_of(parts.begin(), parts.end(), [&](const Bounded& part) {
    return part.due_ == parts[0].due_ || numel(part.shape()) == 0;
  });
  std::array<std::vector<Tensor>, 5> pieces;
  for (const Bounded& part : parts) {
    const Bounded own = round_alike ? part : part.settled();
    for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i].push_back(own.fields_[i]);
  }
  Bounded::Fields fields;
  for (std::size_t i = 0; i < pieces.size(); ++i)
    fields[i] = goldshard::concatenate(pieces[i], axis);
  Bounded all(fields);
  if (round_alike) all.due_ = parts[0].due_;
  return all;
}

}  // namespace goldshard::bounds
