#include "verify/compare/departure.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include <goldshard/tensor/elementwise.hpp>

#include "verify/replay/arrays.hpp"

namespace goldshard {
namespace {

using replay::floats;
using replay::square;

// The σ are upper estimates, but errors that all elements share do not average out.
constexpr double rms_limit = 1.5;
constexpr double least_stddev = 0x1p-149;

bool same(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

struct Totals {
  double count = 0;
  double errors = 0;  // Squared, as are the next two.
  double error_stddevs = 0;
  double relative = 0;
  double highest_peak = 0;
};

// Two ways to look at all elements: each in units of its own σ, which sees small elements
// beside large ones, and all together, which sees a few large ones that are all slightly off.
Departure overall(const Totals& totals, double limit) {
  if (totals.count == 0) return {};
  const double error = std::sqrt(totals.errors / totals.count);
  const double together =
      (rms_limit * std::sqrt(totals.error_stddevs) + limit * totals.highest_peak) /
      std::sqrt(totals.count);
  const double each =
      std::sqrt(totals.relative / totals.count) / (rms_limit + limit / std::sqrt(totals.count));
  const double ratio = std::max(each, error / together);
  return {Departure::Test::rms, error, ratio == 0 ? together : error / ratio, ratio};
}

}  // namespace

// Of that many Gaussian errors, one would exceed it in about one tensor of 10,000.
double element_limit(std::int64_t count) {
  return std::sqrt(2 * std::log(1000 * static_cast<double>(std::max<std::int64_t>(count, 1))));
}

Departure departure(const Tensor& actual, const replay::Expectation& expected) {
  const Shape& shape = actual.shape();
  const std::array held{floats(actual, shape), floats(expected.value, shape),
                        floats(expected.error_stddev, shape), floats(expected.peak, shape)};
  const auto [values, wanted, error_stddevs, peaks] =
      std::array{data_of<float>(held[0]), data_of<float>(held[1]), data_of<float>(held[2]),
                 data_of<float>(held[3])};
  const std::int64_t count = actual.numel();
  const double limit = element_limit(count);
  Departure element{Departure::Test::element};
  Departure not_finite{Departure::Test::finite, HUGE_VAL, 0, HUGE_VAL};
  Totals totals;
  for (std::int64_t i = 0; i < count; ++i) {
    const double error = std::abs(static_cast<double>(values[i]) - wanted[i]);
    if (!std::isfinite(error)) {
      if (!same(values[i], wanted[i]) && not_finite.outliers++ == 0) not_finite.worst = i;
      continue;
    }
    if (error == 0 && wanted[i] == 0) continue;  // Structural zeros would dilute the rest.
    const double error_stddev = std::max<double>(least_stddev, error_stddevs[i]);
    const double peak = std::max<double>(least_stddev, peaks[i]);
    totals = {totals.count + 1, totals.errors + square(error),
              totals.error_stddevs + square(error_stddev),
              totals.relative + square(std::min(error / error_stddev, limit)),
              std::max(totals.highest_peak, peak)};
    const double ratio = error / (limit * peak);
    element.outliers += ratio > 1 ? 1 : 0;
    if (ratio > element.ratio)
      element = {element.test, error, limit * peak, ratio, i, element.outliers};
  }
  if (not_finite.outliers > 0) return not_finite;
  Departure all = overall(totals, limit);
  all.worst = element.worst;
  all.outliers = element.outliers;
  return all.ratio > element.ratio || element.ratio == 0 ? all : element;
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

std::string brief(double value, int digits) {
  std::array<char, 32> buffer{};
  return {buffer.data(), std::to_chars(buffer.data(), buffer.data() + buffer.size(), value,
                                       std::chars_format::general, digits)
                             .ptr};
}

}  // namespace goldshard
