#include "verify/replay/precision.hpp"

#include <algorithm>

#include "verify/replay/arrays.hpp"

namespace goldshard::replay {

Precision precision_of(DType dtype) {
  constexpr double flushed = 0x1p-126;  // GPUs may flush subnormals to zero.
  if (dtype == DType::bf16) return {0x1p-8, flushed};
  if (dtype == DType::f16) return {0x1p-11, 0x1p-25};
  return {0x1p-22, flushed};
}

Tensor rounded(const Tensor& x, const Precision& precision, double count) {
  return pointwise([=](double value) { return precision.spread(value, count); }, x);
}

Tensor sum_spread(const Tensor& sums, const Tensor& term_norms, const SumForm& form,
                  const Precision& precision) {
  const auto parts = static_cast<double>(form.parts);
  // One f32 accumulator, which holds half of the sum on average and rounds after every term.
  const double accumulation =
      precision_of(DType::f32).unit * std::sqrt(static_cast<double>(form.terms) / 6);
  const auto spread = [=](double sum, double terms, double typical) {
    // Partial sums may cancel, so a sum that is small by chance says little about their size.
    const double partial = std::max(terms, typical);
    return in_quadrature(precision.spread(sum, 1 + parts), precision.spread(terms, 2),
                         precision.spread(partial, parts - 1),
                         accumulation * in_quadrature(sum, partial));
  };
  return pointwise(spread, sums, term_norms, typical_size(sums));
}

}  // namespace goldshard::replay
