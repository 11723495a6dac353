#include "judge/departure.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include <goldshard/tensor/elementwise.hpp>

#include "bounds/roundings.hpp"
#include "core/text.hpp"
#include "judge/arrays.hpp"
#include "judge/narrow.hpp"
#include "judge/rows.hpp"

namespace goldshard {
namespace {

using Test = Departure::Test;

constexpr double least_stddev = 0x1p-149;
// Without detail, a whole tensor may share this much of σ: what the values of one binade of bf16
// share by chance, and half as much again.
constexpr double usual_share = 1.0 / 7;

bool same(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

// The elements of an f32 or f64 tensor, in the shape of another.
class Reader {
 public:
  Reader(const Tensor& x, const Shape& shape)
      : held_(x.dtype() == DType::f64 ? contiguous(broadcast_to(x, shape))
                                      : arrays::floats(x, shape)),
        wide_(x.dtype() == DType::f64 ? data_of<double>(held_) : nullptr),
        narrow_(wide_ == nullptr ? data_of<float>(held_) : nullptr) {}

  double operator[](std::int64_t i) const { return wide_ != nullptr ? wide_[i] : narrow_[i]; }

 private:
  Tensor held_;
  const double* wide_;
  const float* narrow_;
};

}  // namespace

// Of that many Gaussian errors, one would exceed it in about one tensor of 10,000.
double element_limit(std::int64_t count) {
  return std::sqrt(2 * std::log(1000 * static_cast<double>(std::max<std::int64_t>(count, 1))));
}

Departure departure(const Tensor& actual, const Expectation& expected) {
  const Shape& shape = actual.shape();
  const Reader values(actual, shape);
  const Reader wanted(expected.value, shape);
  const Reader stddevs(expected.error_stddev, shape);
  const Reader peaks(expected.peak, shape);
  std::vector<Reader> detail;
  if (expected.detail) {
    for (const Tensor* x :
         {&expected.detail->worst, &expected.detail->in_row, &expected.detail->in_all})
      detail.emplace_back(*x, shape);
  }
  const double limit = element_limit(actual.numel());
  Departure element{.test = Test::element, .resolution = HUGE_VAL};
  Departure not_finite{Test::finite, HUGE_VAL, 0, HUGE_VAL, 0, 0, HUGE_VAL};
  RowTests rows(shape, expected.drift, !detail.empty());
  bool has_values = false;
  for (std::int64_t i = 0; i < actual.numel(); ++i) {
    const double error = values[i] - wanted[i];
    if (!std::isfinite(error)) {
      if (!same(values[i], wanted[i]) && not_finite.outliers++ == 0) not_finite.worst = i;
      continue;
    }
    if (error == 0 && wanted[i] == 0) continue;  // Structural zeros would dilute the rest.
    has_values = has_values || wanted[i] != 0;
    const double stddev = std::max(least_stddev, stddevs[i]);
    const double peak = std::max(least_stddev, peaks[i]);
    const double allowed = detail.empty() ? limit * peak : std::min(limit * peak, detail[0][i]);
    const double ratio = error == 0 ? 0 : std::abs(error) / allowed;
    element.outliers += ratio > 1 ? 1 : 0;
    element.resolution = std::min(element.resolution, allowed / std::abs(wanted[i]));
    if (ratio > element.ratio) {
      element.error = element.worst_error = std::abs(error);
      element.tolerance = element.worst_tolerance = allowed;
      element.ratio = ratio;
      element.worst = i;
    }
    // One outlier is for the test of elements.
    rows.add(i, {wanted[i], std::clamp(error, -limit * peak, limit * peak), stddev, peak,
                 detail.empty() ? peak : detail[1][i],
                 detail.empty() ? usual_share * stddev : detail[2][i]});
  }
  if (not_finite.outliers > 0) return not_finite;
  const Departure together = rows.finish();
  if (together.ratio > element.ratio || element.ratio == 0) element.take_test(together);
  // A tensor of zeros has no scale to be wrong by, and no factor is finer than an f32's rounding.
  const double finest = std::min(together.resolution, element.resolution);
  element.resolution = has_values ? std::max(finest, bounds::storing(DType::f32).unit) : 0;
  return element;
}

Departure departure(const Tensor& actual, const Expectation& expected, DType dtype) {
  Departure result = departure(actual, expected);
  if (dtype != DType::f16 && dtype != DType::bf16) return result;
  // A smaller change would be rounded away.
  if (result.resolution > 0)
    result.resolution = std::max(result.resolution, bounds::storing(dtype).unit);
  const Departure cut = likeness(actual, expected.value, truncated(expected.value, dtype), dtype);
  if (cut.fails() && !result.fails()) result.take_test(cut);
  return result;
}

// Errors that are independent of the mistake are about as far from it as from the truth. A few
// values, or many equal ones, could still agree by chance.
Departure likeness(const Tensor& actual, const Tensor& right, const Tensor& mistaken, DType dtype) {
  constexpr std::size_t least_values = 32;
  constexpr double closer = 5;
  const Reader values(actual, actual.shape());
  const Reader truth(cast(right, dtype), actual.shape());
  const Reader other(cast(mistaken, dtype), actual.shape());
  std::set<double> telling;
  double from_truth = 0;
  double from_other = 0;
  for (std::int64_t i = 0; i < actual.numel(); ++i) {
    if (!std::isfinite(values[i] + truth[i] + other[i])) continue;
    if (truth[i] != other[i] && telling.size() < least_values) telling.insert(std::abs(truth[i]));
    from_truth += arrays::square(values[i] - truth[i]);
    from_other += arrays::square(values[i] - other[i]);
  }
  if (telling.size() < least_values || from_truth == 0) return {};
  const auto count = static_cast<double>(actual.numel());
  const double error = std::sqrt(from_truth / count);
  const double tolerance = closer * std::sqrt(from_other / count);
  return {Test::likeness, error, tolerance, error / tolerance};
}

Departure bitwise_departure(const Tensor& actual, const Tensor& expected) {
  const std::vector<double> values = actual.to_vector();
  const std::vector<double> wanted = expected.to_vector();
  Departure result{Departure::Test::bits};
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
  constexpr std::array names{"element", "rms", "one-sided", "likeness", "shape", "finite", "bits"};
  return names.at(static_cast<std::size_t>(test));
}

std::string describe(const Departure& found) {
  const std::string rows = found.rows.empty() ? "" : " over " + found.rows;
  const std::string figures =
      text(brief(found.error), ", and rounding allows ", brief(found.tolerance), ".");
  if (found.test == Test::element) return "Its worst element's error is " + figures;
  if (found.test == Test::rms) return text("Its root mean square error", rows, " is ", figures);
  if (found.test == Test::one_sided)
    return text("Its values", rows, " lean to one side by a share of ", figures);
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
