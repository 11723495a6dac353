#pragma once

#include "judge/bounds/sums.hpp"

namespace goldshard::bounds {

/// Less the maximum of its row. Any shift gives the same softmax, so that has no error of its own.
[[nodiscard]] Bounded shifted(const Bounded& x);

/// A softmax over the last axis, each of whose steps may be stored as `dtype`. A row of -inf gives
/// zeros. The errors of the scores only move weight between the elements of a row, so they are kept
/// apart from those that change the row's sum.
class Softmax {
 public:
  Softmax(const Bounded& scores, DType dtype);

  /// Before it is stored.
  [[nodiscard]] Bounded shares() const;
  /// The stored shares [M, K] times the exact `values` [K, N]. `keys` has a row for each of those,
  /// which decides its scores.
  [[nodiscard]] Bounded mean_of(const Tensor& values, const Tensor& keys,
                                const SumForm& form) const;
  /// With the errors that change the sum alone, and stored.
  [[nodiscard]] Bounded unbalanced() const;
  /// log Σ exp(score), as [..., 1]. For a row of -inf it is NaN.
  [[nodiscard]] Bounded log_sum() const;
  [[nodiscard]] Tensor true_log_sum() const;

 private:
  DType dtype_;
  Tensor top_;
  Bounded scores_ = 0.0;  // Less the top.
  Bounded total_ = 0.0;   // Of their exponentials, with the errors of the sum alone.
  // Each true share, with how far its own score's error would move it if the total stayed. The
  // worst case is the share's own, with all other scores against it.
  Bounded moves_ = 0.0;
};

}  // namespace goldshard::bounds
