#pragma once

#include "bounds/bounded.hpp"

// Sums, which a kernel may add in any order, in f32.
namespace goldshard::bounds {

[[nodiscard]] Bounded sum(const Bounded& x, int axis);
/// The last axis stays, with size 1.
[[nodiscard]] Bounded row_sum(const Bounded& x);
[[nodiscard]] Bounded row_mean(const Bounded& x);
[[nodiscard]] Tensor row_totals(const Tensor& x);

/// What the rules need to know of the terms of one sum. Each field is a sum over them.
struct Terms {
  double value = 0;
  double magnitude = 0;
  double squares = 0;
  /// Their errors. Then the standard deviations, with signs: as if all were too large by the same
  /// share, and as if what a row shares moved all one way.
  Number errors = {};
  double if_scaled = 0;
  double if_shifted = 0;
  /// Not a sum: the largest running total.
  double peak = 0;
};

/// A matrix product whose terms come in parts, as tensor cores may compute it.
class Product {
 public:
  /// Of a [..., M, K] and b [..., K, N].
  void add(const Bounded& a, const Bounded& b);
  [[nodiscard]] Bounded result() const;

 private:
  Shape shape_;
  std::int64_t count_ = 0;
  std::vector<Terms> terms_;
};

[[nodiscard]] Bounded matmul(const Bounded& a, const Bounded& b);

/// `product`, of a and b, if it is cut anywhere and each part is stored as `dtype`.
[[nodiscard]] Bounded with_cuts(const Bounded& product, const Tensor& a, const Tensor& b,
                                DType dtype);

/// The ranks' `parts`, added in any order with every partial sum stored as `dtype`.
[[nodiscard]] Bounded add_stored(const std::vector<Bounded>& parts, DType dtype);

/// For each row of b [..., K, N], as [..., K, 1]: how many equal it. In a product their factors may
/// be equal too, and then make the same errors.
[[nodiscard]] Tensor copies_of_rows(const Tensor& b);

/// For errors of these variances [..., M, K] times b [..., K, N]: how much of the result's variance
/// [..., M, 1] may lie in one direction. That is much if few terms or few directions of b count.
[[nodiscard]] Tensor share_of_one_direction(const Tensor& variances, const Tensor& b);

}  // namespace goldshard::bounds
