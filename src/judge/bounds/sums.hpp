#pragma once

#include <utility>

#include "judge/bounds/bounded.hpp"
#include "tensor/scratch.hpp"

// Sums, which a kernel may add in any order, in f32.
namespace goldshard::bounds {

/// What a training step may do to a sum, beyond what one kernel does. By default, nothing.
struct SumForm {
  /// Rounds each factor of a product, each part of a sum, and each addition of the parts.
  Rounding rounding = {0};
  /// One for each rank or micro-batch that adds some of the terms.
  std::int64_t parts = 1;
  /// These two are allowed by the user: a running total with that rounding, and a share that is cut
  /// off each factor.
  bool has_narrow_total = false;
  double cut = 0;
  /// Whether a product gives only a lower bound of each error, which is quicker.
  bool understates = false;
};

[[nodiscard]] Bounded sum(const Bounded& x, int axis, const SumForm& form = {});
/// Each row of terms goes to the index of `shape`'s first axis that `targets` has for it, unless
/// that is negative.
[[nodiscard]] Bounded scatter_sum(const Bounded& terms, const Tensor& targets, const Shape& shape,
                                  const SumForm& form = {});
/// The last axis stays, with size 1. Plain totals are of f64.
[[nodiscard]] Bounded row_sum(const Bounded& x);
[[nodiscard]] Bounded row_mean(const Bounded& x);
[[nodiscard]] Tensor row_totals(const Tensor& x);

/// One side of a product. It may be the transpose of `held`, which then is not copied.
struct Factor {
  Bounded held;
  bool is_transposed = false;

  Factor(Bounded x, bool transposes = false)  // NOLINT(google-explicit-constructor)
      : held(std::move(x)), is_transposed(transposes) {}
  /// An input, in whichever order its memory has.
  explicit Factor(const Tensor& exact);

  /// Turns something of `held`'s shape to the factor's.
  [[nodiscard]] Tensor operator()(const Tensor& like_held) const;
};

/// A matrix product whose terms come in blocks, as tensor cores may compute it.
class Product {
 public:
  /// `add` will be called about `blocks` times.
  explicit Product(Shape shape, std::int64_t blocks = 1, const SumForm& form = {});
  Product(const Product&) = delete;
  Product& operator=(const Product&) = delete;

  /// Of a [..., M, K] and b [..., K, N], for M of the result's rows.
  void add(const Factor& left, const Factor& right, std::int64_t first_row = 0);
  [[nodiscard]] Bounded result() const;

 private:
  Shape shape_;
  std::int64_t blocks_;
  SumForm form_;
  std::int64_t count_ = 0;
  bool has_magnitudes_ = true;
  // An array for each thing that is known of the terms, and of their errors if they have any.
  Scratch<double> terms_;
  Scratch<double> errors_;
};

[[nodiscard]] Bounded matmul(const Factor& a, const Factor& b, const SumForm& form = {});
/// The ordinary product of two f64 tensors.
[[nodiscard]] Tensor plain_product(const Tensor& a, const Tensor& b);

/// `product`, of a and b, if it is cut anywhere and each part is stored as `dtype`.
[[nodiscard]] Bounded with_cuts(const Bounded& product, const Tensor& a, const Tensor& b,
                                DType dtype);

/// The ranks' `parts`, added in any order with every partial sum stored as `dtype`.
[[nodiscard]] Bounded add_stored(const std::vector<Bounded>& parts, DType dtype);

/// For each row of b [..., K, N], as [..., K, 1]: how many equal it. In a product their factors may
/// be equal too, and then make the same errors.
[[nodiscard]] Tensor copies_of_rows(const Tensor& b);

/// For each row of errors that are the terms of a product, as [..., 1]: the share of their variance
/// that the whole tensor may have in common.
[[nodiscard]] Tensor share_of_all(const Tensor& in_all, const Tensor& variances,
                                  const SumForm& form);

/// For errors of these variances [..., M, K] times b [..., K, N]: how much of the result's variance
/// [..., M, 1] may lie in one direction. That is much if few terms or few directions of b count.
[[nodiscard]] Tensor share_of_one_direction(const Tensor& variances, const Tensor& b,
                                            const SumForm& form);

}  // namespace goldshard::bounds
