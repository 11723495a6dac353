#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/tensor/group_ref.hpp>
#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

namespace detail {
class Term;
struct SumCall;
struct SumParts;
}  // namespace detail

/// What happens to the exact total before its one rounding.
struct RoundOptions {
  /// The total is divided by this positive number.
  std::int64_t divisor = 1;
  /// The square root is taken, after the division. Nothing overflows or underflows on the way.
  bool square_root = false;
  /// Names the sum, so that ranks that mean different sums get an error.
  std::string tag = {};
};

/// A tensor of sums that have not been rounded yet.
///
/// It is a list of terms, which keep their operands alive, and nothing is computed before `round`.
/// So terms from different ops, micro-batches and ranks can still meet in one exact sum:
///
///     (Sum::matmul(x, w).partial_over(group) + Sum(bias)).round(DType::f32)
///
/// Operands are f32, f16 or bf16, in any mix. f64 operands and results get ordinary f64 arithmetic.
class Sum {
 public:
  /// One term: `x` itself.
  explicit Sum(const Tensor& x);
  /// No terms.
  [[nodiscard]] static Sum zero(Shape shape);
  /// A sum that was rounded elsewhere. Unlike `Sum(x)` it keeps a -0, as long as it stays alone.
  [[nodiscard]] static Sum rounded(const Tensor& x);

  /// The elements of `x`, added over `axes`, which are removed.
  [[nodiscard]] static Sum over(const Tensor& x, const std::vector<int>& axes);
  /// The exact elementwise products of `a` and `b`, which broadcast, added over `axes`.
  [[nodiscard]] static Sum product(const Tensor& a, const Tensor& b,
                                   const std::vector<int>& axes = {});
  /// a [..., M, K] times b [K, N] or [..., K, N].
  [[nodiscard]] static Sum matmul(const Tensor& a, const Tensor& b);
  /// The same, but a[..., m, k] has terms only where the boolean `present` [..., M, K] holds. That
  /// is not the same as a zero in `a`, which would turn an infinity in `b` into NaN.
  [[nodiscard]] static Sum masked_matmul(const Tensor& a, const Tensor& b, const Tensor& present);

  [[nodiscard]] const Shape& shape() const { return shape_; }

  /// Takes in the terms of `other`, which has this shape.
  Sum& operator+=(const Sum& other);
  friend Sum operator+(Sum a, const Sum& b) { return a += b; }

  /// Says that the other ranks of `group` hold more of each of these terms. A term that is not
  /// marked so is taken to be the same on all of them, and counts once.
  ///
  /// The groups of one sum must cross like the axes of a mesh, and ranks must meet them in the
  /// same order.
  [[nodiscard]] Sum partial_over(const GroupRef& group) const;

  /// The same sum without its operands: each element's exact total, nearly always in 16 bytes. It
  /// changes no bit, and takes about five times as long as `round`. A parameter's gradient is
  /// folded unasked, between calls of `backward`, once its operands take more than that.
  [[nodiscard]] Sum folded() const;

  // Views move terms and round nothing.
  [[nodiscard]] Sum reshape(const Shape& shape) const;
  [[nodiscard]] Sum transpose(int axis_a = -2, int axis_b = -1) const;
  [[nodiscard]] Sum slice(int axis, Range range) const;
  /// Makes `axis` `size` long, with these terms from index `offset` on.
  [[nodiscard]] Sum pad(int axis, std::int64_t offset, std::int64_t size) const;
  /// Makes `axis` `size` long, and moves the terms of its index i to `targets[i]`. Targets may
  /// repeat, and a negative one drops the terms.
  [[nodiscard]] Sum scatter_add(int axis, const std::vector<std::int64_t>& targets,
                                std::int64_t size) const;

  /// The exact total, rounded once; +0 where it is zero. Collective over every group that the
  /// sum is partial over, where it is an all-reduce.
  [[nodiscard]] Tensor round(DType dtype, const RoundOptions& options = {}) const;

  /// The same as a reduce-scatter: rank r of `group` gets its `sizes[r]` indices of `axis`.
  [[nodiscard]] Tensor round_scattered(DType dtype, const GroupRef& group, int axis,
                                       const std::vector<std::int64_t>& sizes,
                                       const RoundOptions& options = {}) const;

 private:
  friend struct detail::SumParts;

  struct Entry {
    std::shared_ptr<const detail::Term> term;
    std::vector<GroupRef> partial_over;
  };

  Sum(Shape shape, std::shared_ptr<const detail::Term> term);
  [[nodiscard]] static Sum over_axes(const std::vector<Tensor>& factors, std::vector<int> axes);
  [[nodiscard]] Sum moved(Shape shape, std::int64_t run,
                          const std::vector<std::int64_t>& targets) const;
  [[nodiscard]] Sum shifted(int axis, std::int64_t offset, std::int64_t size) const;
  /// A term that all ranks of a group hold counts on the first of them.
  [[nodiscard]] std::vector<std::shared_ptr<const detail::Term>> terms_that_count() const;
  [[nodiscard]] Tensor evaluate(detail::SumCall call, const std::vector<GroupRef>& groups,
                                const RoundOptions& options) const;

  Shape shape_;
  std::vector<Entry> entries_;
  std::vector<GroupRef> groups_;  // Of all entries, in the order in which they were met.
  std::optional<Tensor> rounded_;
};

}  // namespace goldshard
