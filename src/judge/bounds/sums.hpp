#pragma once

#include "judge/bounds/bounded.hpp"
#include "tensor/scratch.hpp"

// Sums, which a kernel may add in any order, in f32.
namespace goldshard::bounds {

/// A narrower `accumulator` is for kernels that are known to be careless.
[[nodiscard]] Bounded sum(const Bounded& x, int axis, DType accumulator = DType::f32);
/// Each term goes to the row-major index of `shape` that `targets` has for it, unless that is
/// negative.
[[nodiscard]] Bounded scatter_sum(const Bounded& terms, const Tensor& targets, const Shape& shape,
                                  DType accumulator);
/// The last axis stays, with size 1.
[[nodiscard]] Bounded row_sum(const Bounded& x);
[[nodiscard]] Bounded row_mean(const Bounded& x);
[[nodiscard]] Tensor row_totals(const Tensor& x);

/// A matrix product whose terms come in parts, as tensor cores may compute it.
class Product {
 public:
  explicit Product(Shape shape, std::int64_t parts = 1);
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;

  /// Of a [..., M, K] and b [..., K, N]. Those of a matrix may be for only M of its rows.
  void add(const Bounded& a, const Bounded& b, std::int64_t first_row = 0);
  [[nodiscard]] Bounded result() const;

 private:
  Shape shape_;
  std::int64_t parts_;
  std::int64_t count_ = 0;
  Scratch<double> terms_;  // An array for each thing that is known of them.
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
