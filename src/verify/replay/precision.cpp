#include "verify/replay/precision.hpp"

#include <algorithm>

#include "judge/arrays.hpp"

namespace goldshard::replay {

Tensor rounded(const Tensor& x, const Rounding& precision, double count) {
  return pointwise([=](double value) { return precision.error_stddev(value, count); }, x);
}

double unsampled_stddev(double p, double score_stddev) {
  constexpr double reach = 3;
  const double rise = std::min(reach * score_stddev, 500.0);
  const double growth = p * (1 - p) * (std::expm1(rise) - rise);
  return in_quadrature(std::min(growth, 1.0) / reach,
                       p * p * (1 - p) * std::min(score_stddev, 2.0));
}

Tensor sum_stddev(const Tensor& sums, const Tensor& term_norms, const SumForm& form,
                  const Rounding& precision) {
  const auto parts = static_cast<double>(form.parts);
  // One f32 accumulator, which holds half of the sum on average and rounds after every term.
  const double accumulation =
      bounds::operation.unit * std::sqrt(static_cast<double>(form.terms) / 6);
  const auto error_stddev = [=](double sum, double terms, double typical) {
    // Partial sums may cancel, so a sum that is small by chance says little about their size.
    const double partial = std::max(terms, typical);
    return in_quadrature(precision.error_stddev(sum, 1 + parts), precision.error_stddev(terms, 2),
                         precision.error_stddev(partial, parts - 1),
                         accumulation * in_quadrature(sum, partial));
  };
  return pointwise(error_stddev, sums, term_norms, typical_size(sums));
}

}  // namespace goldshard::replay
