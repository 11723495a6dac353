#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/verdict.hpp>

// The tests that `op` and `compare` hold a tensor to. docs/tolerances.md derives them.
namespace goldshard {

/// What a tensor should be, and how a correct one may differ. Each is f32 or f64, and broadcasts to
/// the shape of `value`.
struct Expectation {
  Tensor value;
  /// σ of each element's error.
  Tensor error_stddev;
  /// The same for judging single elements. It is larger where σ is an estimate from a few samples.
  Tensor peak;

  /// What `op` knows besides: the worst case, and the part of σ that may be one error for a row.
  struct Detail {
    Tensor worst;
    Tensor in_row;
  };
  std::optional<Detail> detail = {};
  /// By what share all values may be off together, beyond what those say.
  double drift = 0;
  /// The part of σ that may be one error for the whole tensor.
  Tensor in_all = zeros({});
};

/// Without detail, a whole tensor may share at least this much of σ: what the values of one binade
/// of bf16 share by chance, and half as much again.
inline constexpr double usual_share = 1.0 / 7;

/// How far a tensor is from what was expected, by whichever test it comes closest to failing.
struct Mismatch {
  enum class Test { element, rms, one_sided, likeness, shape, finite, bits, dtype, grant };

  Test test = Test::rms;
  /// In the tensor's own units: of one element, or a root mean square. For `one_sided` and `grant`,
  /// a share.
  double error = 0;
  double tolerance = 0;
  /// The error over the tolerance.
  double ratio = 0;
  /// The local index of the worst element, and how many are beyond their own tolerance.
  std::int64_t worst = 0;
  std::int64_t outliers = 0;
  /// That element's error and tolerance.
  double worst_error = 0;
  double worst_tolerance = 0;
  /// The least X for which the right values times 1 + X would fail.
  double resolution = 0;
  /// The rows that the test was of, such as "indices 8:16 of axis 1", unless it was of all.
  std::string rows = {};
  /// The true values are themselves zero to rounding, so that zeros are right.
  bool is_zero = false;
  /// The share by which all values together lean to one side, each counted in units of its σ.
  double lean = 0;

  /// Takes over the first four fields, and the rows.
  void take_test(const Mismatch& other) {
    std::tie(test, error, tolerance, ratio, rows) =
        std::tie(other.test, other.error, other.tolerance, other.ratio, other.rows);
  }
  [[nodiscard]] bool fails() const { return ratio > 1; }
  /// Whether zeros would have passed too.
  [[nodiscard]] bool shows_nothing() const { return !fails() && resolution >= 1; }
  [[nodiscard]] Status status() const { return status_of(fails(), shows_nothing() && !is_zero); }
};

[[nodiscard]] std::string to_string(Mismatch::Test test);
/// A sentence about the test's figures, or nothing if it has none.
[[nodiscard]] std::string describe(const Mismatch& found);

/// Of a tensor that could not be compared at all.
inline const Mismatch misplaced{Mismatch::Test::shape, HUGE_VAL, 0, HUGE_VAL};

/// How many σ the worst of `count` elements may be off.
[[nodiscard]] double element_limit(std::int64_t count);

[[nodiscard]] Mismatch mismatch(const Tensor& actual, const Expectation& expected);
/// The same for values that were stored as `dtype`. They also fail if they were cut off, not
/// rounded.
[[nodiscard]] Mismatch mismatch(const Tensor& actual, const Expectation& expected, DType dtype);
/// Its two further steps. No change shows that would be rounded away.
[[nodiscard]] Mismatch stored_as(Mismatch found, DType dtype);
[[nodiscard]] Mismatch unless_cut(Mismatch found, const Tensor& actual, const Tensor& right,
                                  DType dtype);
/// `actual` in f64. Where it equals `ours` and is beyond the worst case, it has the true value.
[[nodiscard]] Tensor with_ours_as_true(const Tensor& actual, const Tensor& ours,
                                       const Expectation& expected);
/// Any difference fails, even that between -0 and +0.
[[nodiscard]] Mismatch bitwise_mismatch(const Tensor& actual, const Tensor& expected);

/// A tolerance is wide enough for careless rounding, and so for small bugs too. This fails values
/// that are far closer to what a known mistake gives than to the `right` ones, which no rounding
/// is.
[[nodiscard]] Mismatch likeness(const Tensor& actual, const Tensor& right, const Tensor& mistaken,
                                DType dtype);

/// What `likeness` adds up, of some elements: as they are, and relative to their true values.
struct Distances {
  /// Of squares: how far the values are from the truth and from the mistake, and those from each
  /// other. The last is of the squares of those last terms.
  struct Sums {
    double from_truth = 0;
    double from_other = 0;
    double between = 0;
    double between_squared = 0;
  };
  std::array<Sums, 2> views = {};
  /// The sizes of some true values that tell the mistake from the truth.
  std::set<double> telling = {};

  Distances() = default;
  Distances(const Tensor& actual, const Tensor& right, const Tensor& mistaken, DType dtype);
  void operator+=(const Distances& more);

  /// Whether this `part` is so far from its mistake that a whole with these errors cannot be like
  /// it.
  [[nodiscard]] bool are_unlike_given(const Distances& part) const;
};

/// The rank of a kernel's result, which has none.
inline constexpr int no_rank = -1;

/// One rank's values, with what was expected of them.
struct Evidence {
  int rank;
  Slice slice;
  Tensor actual;
  Expectation expected;
  Mismatch mismatch = {};
  /// Where it is set, the values are not judged, and both have zeros.
  std::optional<Tensor> padding = {};
};

/// `x` with zeros at any padding.
[[nodiscard]] Tensor without(const std::optional<Tensor>& padding, const Tensor& x);

/// With three significant digits, or as many as asked for.
[[nodiscard]] std::string brief(double value, int digits = 3);

}  // namespace goldshard
