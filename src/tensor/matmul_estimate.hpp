#pragma once

#include <cstdint>

#include "tensor/matrix_view.hpp"

namespace goldshard {

/// How to bound the sum of the magnitudes of a dot product's addends.
enum class MatmulBound {
  /// By the norms of the two lines, which costs next to nothing.
  norms,
  /// By a second product, of |a| and |b|. It proves the many zeros of a sparse product.
  magnitudes,
};

/// Writes the f64 dot product of each line of `a` with each line of `b` to `values`, and a bound on
/// its error to `bounds`; both are [a.count, b.count]. docs/numerics.md proves the bounds.
void estimate_matmul(const MatrixView& a, const MatrixView& b, std::int64_t depth,
                     MatmulBound bound, double* values, double* bounds);

}  // namespace goldshard
