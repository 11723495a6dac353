#pragma once

#include <cstdint>

#include "tensor/matrix_view.hpp"

namespace goldshard {

/// Writes the f64 dot product of each line of `a` with each line of `b` to `values`, and a bound on
/// its error to `bounds`; both are [a.count, b.count]. docs/numerics.md proves the bounds. A caller
/// that knows the estimates to be exact passes no `bounds`.
void estimate_matmul(const MatrixView& a, const MatrixView& b, std::int64_t depth, double* values,
                     double* bounds);

}  // namespace goldshard
