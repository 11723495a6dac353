// Holds a tensor to the tests of docs/tolerances.md, in one pass over its rows.
//
// 1. Each element's error is measured against its own tolerance. An error of 0.03 where σ is 0.001,
//    among a million elements, is 30 σ where 6.4 are allowed, so its ratio is 4.7.
// 2. The same elements go to `RowTests`, which finds what no single one shows: errors that are all
//    a little too large, or that all lean one way.
// 3. The test with the highest ratio is reported, and the finest resolution of any.

#include "judge/statistics/mismatch.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "core/vectorized.hpp"
#include "judge/bounds/roundings.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/narrow.hpp"
#include "judge/statistics/rows.hpp"
#include "tensor/reader.hpp"

namespace goldshard {
namespace {

using Test = Mismatch::Test;

constexpr double least_stddev = 0x1p-149;

bool same(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

// What the test of single elements has found in some of them.
struct Elements {
  Mismatch worst{.test = Test::element, .resolution = HUGE_VAL};
  Mismatch not_finite{Test::finite, HUGE_VAL, 0, HUGE_VAL, 0, 0, HUGE_VAL};
  bool has_values = false;
  bool has_nans = false;
  bool has_infinities = false;

  void add_later(const Elements& later) {
    if (not_finite.outliers == 0) not_finite.worst = later.not_finite.worst;
    not_finite.outliers += later.not_finite.outliers;
    const std::int64_t outliers = worst.outliers + later.worst.outliers;
    const double resolution = std::min(worst.resolution, later.worst.resolution);
    if (later.worst.ratio > worst.ratio) worst = later.worst;
    worst.outliers = outliers;
    worst.resolution = resolution;
    has_values = has_values || later.has_values;
    has_nans = has_nans || later.has_nans;
    has_infinities = has_infinities || later.has_infinities;
  }
};

class Examiner {
 public:
  struct Row {
    Elements elements;
    RowTests::Views sums;
  };

  Examiner(const Tensor& actual, const Expectation& expected)
      : limit_(element_limit(actual.numel())), has_detail_(expected.detail) {
    const auto detail = expected.detail.value_or(Expectation::Detail{});
    for (const Tensor& x : {actual, expected.value, expected.error_stddev, expected.peak,
                            expected.in_all, detail.worst, detail.in_row}) {
      if (has_detail_ || readers_.size() < 5)
        readers_.emplace_back(broadcast_to(x, actual.shape()));
    }
  }

  // The worst element is noted only if its ratio is above `so_far`.
  [[nodiscard]] Row examine(Range row, const RowTests& tests, double so_far) const {
    Row found{};
    found.elements.worst.ratio = so_far;
    std::array<Chunk<double>, 7> scratch;
    RowTests::Elements kept;
    Chunk<double> tolerances;
    for_each_chunk(row, [&](Range range) {
      std::array<const double*, 7> in{};
      for (std::size_t k = 0; k < in.size(); ++k)
        in[k] = k < readers_.size() ? readers_[k].read(range, scratch[k]) : in[3];
      kept.size = range.size();
      const bool needs_a_look = measure(in, kept, tolerances.data(), found.elements);
      for (std::int64_t i = 0; needs_a_look && i < range.size(); ++i)
        note(range.begin + i, in[0][i], in[1][i], tolerances[i], found.elements);
      tests.gather(kept, found.sums);
    });
    return found;
  }

 private:
  // Fills `kept` and `tolerances`. Returns whether an element is not finite, is beyond its
  // tolerance, or is the worst so far.
  bool measure(const std::array<const double*, 7>& in, RowTests::Elements& kept, double* tolerances,
               Elements& found) const {
    const double uncapped = has_detail_ ? 0 : HUGE_VAL;
    const double least_share = has_detail_ ? 0 : usual_share;
    constexpr double tiny = 0x1p-1000;  // Tells a value with an infinite tolerance from a zero.
    Chunk<double> ratios;
    Chunk<double> sharpness;  // 1 over the resolution.
    for_each_index({0, kept.size}, [=, limit = limit_, &kept, &ratios, &sharpness](std::int64_t i) {
      const auto larger = [](double a, double b) { return a > b ? a : b; };
      const auto smaller = [](double a, double b) { return a < b ? a : b; };
      const auto [actual, right, given_stddev, given_peak, in_all, worst, in_row] =
          std::array{in[0][i], in[1][i], in[2][i], in[3][i], in[4][i], in[5][i], in[6][i]};
      const double stddev = larger(given_stddev, least_stddev);
      const double peak = larger(given_peak, least_stddev);
      const double reach = limit * peak;
      const double tolerance = smaller(worst + uncapped, reach);
      const double size = std::abs(actual - right);
      const double ratio = size / tolerance;
      const double least = std::abs(right) / tolerance + tiny;
      tolerances[i] = tolerance;
      ratios[i] = size < HUGE_VAL ? larger(ratio, 0) : HUGE_VAL;
      sharpness[i] = (size < HUGE_VAL ? right : 0) == 0 ? 0 : least;
      // Structural zeros would dilute the rest, and one outlier is for the test of elements.
      const bool counts = (size + peak < HUGE_VAL ? size + std::abs(right) : 0) > 0;
      const double error = std::copysign(smaller(size, reach), actual - right);
      const double common = larger(in_all, least_share * stddev);
      kept.value[i] = counts ? right : 0;
      kept.error[i] = counts ? error : 0;
      kept.error_stddev[i] = counts ? stddev : 0;
      kept.peak[i] = counts ? peak : 0;
      kept.in_row[i] = counts ? in_row : 0;
      kept.in_all[i] = counts ? common : 0;
    });
    const auto [highest, sharpest] = totals_of<0, 2>(kept.size, [&](std::int64_t i) {
      return std::array{ratios[i], sharpness[i]};
    });
    found.has_values = found.has_values || sharpest > 0;
    if (sharpest > tiny) found.worst.resolution = std::min(found.worst.resolution, 1 / sharpest);
    return highest > std::min(1.0, found.worst.ratio);
  }

  void note(std::int64_t index, double value, double wanted, double tolerance,
            Elements& found) const {
    const double error = std::abs(value - wanted);
    if (!std::isfinite(error)) {
      if (!same(value, wanted) && found.not_finite.outliers++ == 0) found.not_finite.worst = index;
      (std::isnan(wanted) ? found.has_nans : found.has_infinities) = true;
      return;
    }
    Mismatch& worst = found.worst;
    const double ratio = error == 0 ? 0 : error / tolerance;
    worst.outliers += ratio > 1 ? 1 : 0;
    if (ratio <= worst.ratio) return;
    worst.error = worst.worst_error = error;
    worst.tolerance = worst.worst_tolerance = tolerance;
    worst.ratio = ratio;
    worst.worst = index;
  }

  double limit_;
  bool has_detail_;
  // The actual values, and then the fields of the expectation.
  std::vector<Reader> readers_;
};

// Sums of squares: how far values are from the truth and from a mistake, and those from each other.
struct Distances {
  double from_truth = 0;
  double from_other = 0;
  double between = 0;
  double between_squared = 0;

  void add(double value, double truth, double other, double unit) {
    const double gap = arrays::square((truth - other) * unit);
    from_truth += arrays::square((value - truth) * unit);
    from_other += arrays::square((value - other) * unit);
    between += gap;
    between_squared += gap * gap;
  }

  // Above 1 if they are five times closer to the mistake. It is 0 if a few large gaps outweigh the
  // rest.
  [[nodiscard]] double ratio() const {
    constexpr double least_gaps = 10;
    if (from_truth == 0 || between * between < least_gaps * between_squared) return 0;
    return std::sqrt(from_truth / from_other) / 5;
  }
};

}  // namespace

// Of that many Gaussian errors, one would exceed it in about one tensor of 10,000.
double element_limit(std::int64_t count) {
  return std::sqrt(2 * std::log(1000 * static_cast<double>(std::max<std::int64_t>(count, 1))));
}

Mismatch mismatch(const Tensor& actual, const Expectation& expected) {
  constexpr std::int64_t rows_at_once = 4096;
  const std::int64_t count = actual.numel();
  const std::int64_t width = actual.ndim() < 2 || count == 0 ? elementwise_grain : actual.size(-1);
  const Examiner examiner(actual, expected);
  RowTests rows(actual.shape(), expected.drift, expected.detail.has_value());
  Elements all;
  for (std::int64_t first = 0; first * width < count; first += rows_at_once) {
    std::vector<Examiner::Row> found(std::min(rows_at_once, ceil_div(count, width) - first));
    parallel_for(std::ssize(found), ceil_div(elementwise_grain, width), [&](Range range) {
      double so_far = all.worst.ratio;
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        const std::int64_t start = (first + i) * width;
        found[i] = examiner.examine({start, std::min(start + width, count)}, rows, so_far);
        so_far = found[i].elements.worst.ratio;
      }
    });
    for (std::int64_t i = 0; i < std::ssize(found); ++i) {
      all.add_later(found[i].elements);
      rows.add_row(first + i, found[i].sums);
    }
  }
  if (all.not_finite.outliers > 0) return all.not_finite;
  Mismatch element = all.worst;
  const Mismatch together = rows.finish();
  if (together.ratio > element.ratio || element.ratio == 0) element.take_test(together);
  element.lean = together.lean;
  // A tensor of zeros has no scale to be wrong by, and no factor is finer than an f32's rounding.
  const double finest = std::min(together.resolution, element.resolution);
  element.resolution = all.has_values ? std::max(finest, bounds::storing(DType::f32).unit) : 0;
  // NaNs agree whatever made them.
  if (count == 0 || (all.has_nans && !all.has_values && !all.has_infinities))
    element.resolution = HUGE_VAL;
  return element;
}

Mismatch mismatch(const Tensor& actual, const Expectation& expected, DType dtype) {
  Mismatch result = mismatch(actual, expected);
  if (!arrays::is_narrow(dtype)) return result;
  // A smaller change would be rounded away.
  if (result.resolution > 0)
    result.resolution = std::max(result.resolution, bounds::storing(dtype).unit);
  const auto if_cut = [&](Range part) {
    const auto of = [&](const Tensor& x) { return slice(reshape(x, {x.numel()}), 0, part); };
    const Tensor right = of(broadcast_to(expected.value, actual.shape()));
    return likeness(of(actual), right, truncated(right, dtype), dtype);
  };
  // Most tensors are plainly not cut off, as a part of them shows.
  const std::int64_t count = actual.numel();
  Mismatch cut = if_cut({0, std::min(count, elementwise_grain)});
  if (count > elementwise_grain && (cut.ratio == 0 || cut.ratio > 0.4)) cut = if_cut({0, count});
  if (cut.fails() && !result.fails()) result.take_test(cut);
  return result;
}

// Errors that are independent of the mistake are about as far from it as from the truth. A few
// values, or many equal ones, could still agree by chance.
Mismatch likeness(const Tensor& actual, const Tensor& right, const Tensor& mistaken, DType dtype) {
  constexpr std::size_t least_values = 32;
  const double least_normal = dtype == DType::f16 ? 0x1p-14 : 0x1p-126;
  const Reader values(actual);
  const Reader truth(broadcast_to(cast(right, dtype), actual.shape()));
  const Reader other(broadcast_to(cast(mistaken, dtype), actual.shape()));
  std::set<double> telling;
  Distances plain;
  Distances relative;
  std::array<Chunk<double>, 3> scratch;
  for_each_chunk({0, actual.numel()}, [&](Range range) {
    const double* x = values.read(range, scratch[0]);
    const double* y = truth.read(range, scratch[1]);
    const double* z = other.read(range, scratch[2]);
    for (std::int64_t i = 0; i < range.size(); ++i) {
      // Among subnormals, an underflow on the way looks like truncation.
      if (!std::isfinite(x[i] + y[i] + z[i]) || (y[i] != 0 && std::abs(y[i]) < least_normal))
        continue;
      // The mistake was computed in f32. A correct kernel may round as that did, or cancel to zero.
      const bool tells = z[i] != 0 && std::abs(z[i] - y[i]) > 0x1p-20 * std::abs(y[i]);
      const double wrong = tells ? z[i] : y[i];
      if (telling.size() < least_values && y[i] != wrong) telling.insert(std::abs(y[i]));
      plain.add(x[i], y[i], wrong, 1);
      if (y[i] != 0) relative.add(x[i], y[i], wrong, 1 / y[i]);
    }
  });
  const double ratio = std::max(plain.ratio(), relative.ratio());
  if (telling.size() < least_values || ratio == 0) return {};
  const double error = std::sqrt(plain.from_truth / static_cast<double>(actual.numel()));
  return {Test::likeness, error, error / ratio, ratio};
}

Mismatch bitwise_mismatch(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> values = actual.to_vector();
  const std::vector<double> wanted = expected.to_vector();
  Mismatch result{Mismatch::Test::bits};
  for (std::size_t i = 0; i < values.size(); ++i) {
    const bool zeros_differ = values[i] == 0 && std::signbit(values[i]) != std::signbit(wanted[i]);
    if (same(values[i], wanted[i]) && !zeros_differ) continue;
    const double difference = std::abs(values[i] - wanted[i]);
    const double error = std::isnan(difference) ? HUGE_VAL : difference;
    if (result.outliers++ > 0 && error <= result.error) continue;
    result = {result.test, error, 0, HUGE_VAL, static_cast<std::int64_t>(i), result.outliers};
  }
  return result;
}

Tensor without(const std::optional<Tensor>& padding, const Tensor& x) {
  return padding ? select(*padding, 0, x) : x;
}

std::string to_string(Test test) {
  constexpr std::array names{"element", "rms",  "one-sided", "likeness", "shape",
                             "finite",  "bits", "dtype",     "grant"};
  return names.at(static_cast<std::size_t>(test));
}

std::string describe(const Mismatch& found) {
  const std::string rows = found.rows.empty() ? "" : " over " + found.rows;
  const std::string figures =
      text(brief(found.error), ", and rounding allows ", brief(found.tolerance), ".");
  if (found.test == Test::element) return "Its worst element's error is " + figures;
  if (found.test == Test::rms) return text("Its root mean square error", rows, " is ", figures);
  if (found.test == Test::one_sided)
    return text("Its values", rows, " have a relative bias of ", figures);
  if (found.test == Test::grant) {
    return text("It is off by ", brief(100 * found.error),
                "%, and reduced precision may cost at most ", brief(100 * found.tolerance),
                "% unless you allow it.");
  }
  if (found.test != Test::likeness) return "";
  return "The error is small, but matches that mistake too closely to be rounding.";
}

std::string brief(double value, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                                       std::chars_format::general, digits)
                             .ptr};
}

}  // namespace goldshard
