#pragma once

#include <cmath>
#include <cstdint>

#include <goldshard/tensor/tensor.hpp>

// What correct arithmetic may get wrong. A *spread* is the standard deviation of an element's
// error in the least careful implementation that is still correct.
namespace goldshard::replay {

struct Precision {
  /// Rounding to nearest moves x by at most unit · |x| + floor.
  double unit;
  double floor;

  /// The spread that `count` roundings of values of this size add. Each is uniform in its bounds.
  [[nodiscard]] double spread(double size, double count = 1) const {
    return std::sqrt(count / 3) * (unit * std::abs(size) + floor);
  }
};

/// f32 is granted two units in the last place, as GPUs' exp, rsqrt and division need. f16's floor
/// is that of a run without a loss scale, since a dump does not tell which it used.
[[nodiscard]] Precision precision_of(DType dtype);

/// The spread of `count` roundings of each element.
[[nodiscard]] Tensor rounded(const Tensor& x, const Precision& precision, double count = 1);

struct SumForm {
  std::int64_t terms;
  /// How many partial sums, one for each rank or micro-batch, are rounded before they are added.
  std::int64_t parts = 1;
};

/// The spread of sums, given for each the root of the sum of its terms' squares.
[[nodiscard]] Tensor sum_spread(const Tensor& sums, const Tensor& term_norms, const SumForm& form,
                                const Precision& precision);

}  // namespace goldshard::replay
