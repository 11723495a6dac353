#include "judge/statistics/mismatch.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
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
      : limit_(element_limit(actual.numel())) {
    std::vector<Tensor> all{actual, expected.value, expected.error_stddev, expected.peak};
    if (const auto& more = expected.detail)
      all.insert(all.end(), {more->worst, more->in_row, more->in_all});
    for (const Tensor& x : all) readers_.emplace_back(broadcast_to(x, actual.shape()));
  }

  [[nodiscard]] Row examine(Range row, const RowTests& tests) const {
    Row found{};
    std::array<Chunk<double>, 7> scratch;
    std::array<RowTests::Element, std::tuple_size_v<Chunk<double>>> kept;
    const bool has_detail = readers_.size() == scratch.size();
    for_each_chunk(row, [&](Range range) {
      std::array<const double*, 7> in{};
      for (std::size_t k = 0; k < readers_.size(); ++k) in[k] = readers_[k].read(range, scratch[k]);
      std::size_t count = 0;
      for (std::int64_t i = 0; i < range.size(); ++i) {
        const double stddev = std::max(least_stddev, in[2][i]);
        const double peak = std::max(least_stddev, in[3][i]);
        const double reach = limit_ * peak;
        const double allowed = has_detail ? std::min(reach, in[4][i]) : reach;
        if (!test(range.begin + i, in[0][i], in[1][i], allowed, found.elements) || peak == HUGE_VAL)
          continue;
        // One outlier is for the test of elements.
        kept[count++] = {in[1][i],
                         std::clamp(in[0][i] - in[1][i], -reach, reach),
                         stddev,
                         peak,
                         has_detail ? in[5][i] : peak,
                         has_detail ? in[6][i] : usual_share * stddev};
      }
      tests.gather(std::span(kept).first(count), found.sums);
    });
    return found;
  }

 private:
  // Returns whether the element counts in the other tests.
  static bool test(std::int64_t index, double value, double wanted, double allowed,
                   Elements& found) {
    const double error = std::abs(value - wanted);
    if (!std::isfinite(error)) {
      if (!same(value, wanted) && found.not_finite.outliers++ == 0) found.not_finite.worst = index;
      (std::isnan(wanted) ? found.has_nans : found.has_infinities) = true;
      return false;
    }
    if (error == 0 && wanted == 0) return false;  // Structural zeros would dilute the rest.
    found.has_values = found.has_values || wanted != 0;
    Mismatch& worst = found.worst;
    const double ratio = error == 0 ? 0 : error / allowed;
    worst.outliers += ratio > 1 ? 1 : 0;
    worst.resolution = std::min(worst.resolution, allowed / std::abs(wanted));
    if (ratio > worst.ratio) {
      worst.error = worst.worst_error = error;
      worst.tolerance = worst.worst_tolerance = allowed;
      worst.ratio = ratio;
      worst.worst = index;
    }
    return true;
  }

  double limit_;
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
      for (std::int64_t i = range.begin; i < range.end; ++i) {
        const std::int64_t start = (first + i) * width;
        found[i] = examiner.examine({start, std::min(start + width, count)}, rows);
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
  const Mismatch cut = likeness(actual, expected.value, truncated(expected.value, dtype), dtype);
  if (cut.fails() && !result.fails()) result.take_test(cut);
  return result;
}

// Errors that are independent of the mistake are about as far from it as from the truth. A few
// values, or many equal ones, could still agree by chance.
Mismatch likeness(const Tensor& actual, const Tensor& right, const Tensor& mistaken, DType dtype) {
  constexpr std::size_t least_values = 32;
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
      if (!std::isfinite(x[i] + y[i] + z[i])) continue;
      if (telling.size() < least_values && y[i] != z[i]) telling.insert(std::abs(y[i]));
      plain.add(x[i], y[i], z[i], 1);
      if (y[i] != 0) relative.add(x[i], y[i], z[i], 1 / y[i]);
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
    return text("Its values", rows, " lean to one side by a share of ", figures);
  if (found.test == Test::grant) {
    return text("It is off by ", brief(100 * found.error), "%, and no more than ",
                brief(100 * found.tolerance), "% is granted unasked.");
  }
  if (found.test != Test::likeness) return "";
  return "The error is small, but is too like that mistake's to be rounding.";
}

std::string brief(double value, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                                       std::chars_format::general, digits)
                             .ptr};
}

}  // namespace goldshard
