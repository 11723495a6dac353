#pragma once

#include <cmath>
#include <cstdint>
#include <string>

#include "verify/replay/replay.hpp"

namespace goldshard {

/// How far a tensor is from what was expected, by whichever test it comes closest to failing.
struct Departure {
  enum class Test { element, rms, shape, finite, bits };

  Test test = Test::rms;
  /// In the tensor's own units: of one element, or a root mean square.
  double error = 0;
  double tolerance = 0;
  /// The error over the tolerance.
  double ratio = 0;
  /// The local index of the worst element, and how many are beyond their own tolerance.
  std::int64_t worst = 0;
  std::int64_t outliers = 0;

  [[nodiscard]] bool fails() const { return ratio > 1; }
};

/// Of a tensor that could not be compared at all.
inline constexpr Departure misplaced{Departure::Test::shape, HUGE_VAL, 0, HUGE_VAL};

/// How many σ the worst of `count` elements may be off.
[[nodiscard]] double element_limit(std::int64_t count);

[[nodiscard]] Departure departure(const Tensor& actual, const replay::Expectation& expected);
/// Any difference fails, even that between -0 and +0.
[[nodiscard]] Departure bitwise_departure(const Tensor& actual, const Tensor& expected);

/// One rank's values, with what was expected of them.
struct Evidence {
  int rank;
  Slice slice;
  Tensor actual;
  replay::Expectation expected;
  Departure departure = {};
  /// Where it is set, the values are not judged, and both have zeros.
  std::optional<Tensor> padding = {};
};

/// `x` with zeros at any padding.
[[nodiscard]] Tensor without(const std::optional<Tensor>& padding, const Tensor& x);

/// With three significant digits, or as many as asked for.
[[nodiscard]] std::string brief(double value, int digits = 3);

}  // namespace goldshard
