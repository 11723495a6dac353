#include "compare/replay/precision.hpp"

#include <algorithm>

#include "judge/statistics/arrays.hpp"

namespace goldshard::replay {

Tensor rounded(const Tensor& x, const Rounding& precision, double count) {
  return pointwise([=](double value) { return precision.error_stddev(value, count); }, x);
}

Tensor sum_stddev(const Tensor& sums, const Tensor& term_norms, const SumForm& form,
                  const Rounding& precision) {
  const auto parts = static_cast<double>(form.parts);
  // One f32 accumulator, which holds half of the sum on average and rounds after every term.
  const double accumulation =
      bounds::operation.unit * std::sqrt(static_cast<double>(form.terms) / 6);
  // Each term may be flushed to zero, or either of its factors, and the losses may share a sign.
  const double flushed =
      static_cast<double>(form.terms) * bounds::smallest_normal * (1 + form.largest_factor) / 3;
  const auto error_stddev = [=](double sum, double terms, double typical) {
    // Partial sums may cancel, so a sum that is small by chance says little about their size.
    const double partial = std::max(terms, typical);
    return in_quadrature(precision.error_stddev(sum, 1 + parts), precision.error_stddev(terms, 2),
                         precision.error_stddev(partial, parts - 1),
                         form.operands.error_stddev(std::max(terms, std::abs(sum)), 2),
                         accumulation * in_quadrature(sum, partial), flushed);
  };
  return pointwise(error_stddev, sums, term_norms, typical_size(sums));
}

}  // namespace goldshard::replay
