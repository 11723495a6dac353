#pragma once

#include <algorithm>

#include <cmath>
#include <cstdint>

#include <goldshard/tensor/tensor.hpp>

#include "judge/bounds/exponential.hpp"
#include "judge/bounds/roundings.hpp"
#include "judge/statistics/arrays.hpp"

// What correct arithmetic may get wrong. σ is the standard deviation of an element's
// error in the least careful implementation that is still correct.
namespace goldshard::replay {

using namespace arrays;
using bounds::computing_in;
using bounds::Rounding;

/// The σ of `count` roundings of each element.
[[nodiscard]] Tensor rounded(const Tensor& x, const Rounding& precision, double count = 1);

/// What a few samples miss of the error in a softmax's share `p`, if its score has this σ: the
/// exponential's growth beyond its slope, and the errors of two rivals, which often cancel in all
/// of them.
[[nodiscard]] inline double unsampled_stddev(double p, double score_stddev) {
  constexpr double sigmas = 3;
  const double rise = std::min(sigmas * score_stddev, 500.0);
  const double growth = p * (1 - p) * (bounds::exponential(rise) - 1 - rise);
  return in_quadrature(std::min(growth, 1.0) / sigmas,
                       p * p * (1 - p) * std::min(score_stddev, 2.0));
}

struct SumForm {
  std::int64_t terms;
  /// How many partial sums, one for each rank or micro-batch, are rounded before they are added.
  std::int64_t parts = 1;
  /// No factor of a term is larger.
  double largest_factor = 0;
  /// Of each factor, beyond the run's own.
  Rounding operands = {0};
};

/// The σ of sums, given for each the root of the sum of its terms' squares.
[[nodiscard]] Tensor sum_stddev(const Tensor& sums, const Tensor& term_norms, const SumForm& form,
                                const Rounding& precision);

}  // namespace goldshard::replay
