#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <goldshard/tensor/sum.hpp>

#include "core/accumulator.hpp"
#include "tensor/estimates.hpp"

namespace goldshard {

using detail::Term;
using TermPtr = std::shared_ptr<const Term>;
using Terms = std::vector<TermPtr>;

/// One entry of a `Sum`: something that contributes addends to each of its elements.
///
/// A term can be asked in two ways. `estimate` is fast and says how far off it may be, which
/// decides nearly every element. `add_exactly` is slow and settles the rest.
class detail::Term {
 public:
  struct Traits {
    /// The size of the sum's last axis. Tiles see the sum as a matrix of this width.
    std::int64_t columns;
    /// Roughly the work for one element, in multiply-adds, for sharing it among threads.
    std::int64_t cost;
    /// Whether an operand is f64. Then the estimate is all that there is.
    bool is_f64;
    /// Roughly the memory that folding the term would free.
    std::int64_t bytes;
  };

  explicit Term(Traits traits) : traits_(traits) {}
  virtual ~Term() = default;

  [[nodiscard]] const Traits& traits() const { return traits_; }

  /// Called by the rank's own thread before the other functions.
  virtual void prepare() const {}

  /// Adds this term's part of `tile` to `into`.
  virtual void estimate(const Tile& tile, Estimates& into) const = 0;

  /// Adds the addends of element `indices[i]` to `totals[i]`. All of them are finite.
  virtual void add_exactly(std::span<const std::int64_t> indices,
                           std::span<Accumulator> totals) const = 0;

  /// Terms that add up to this one, and whose estimates are exact more often, or else none. Asking
  /// for them takes the place of `prepare`.
  [[nodiscard]] virtual Terms pieces() const { return {}; }
  /// Whether it only shows another term's elements in other places.
  [[nodiscard]] virtual bool is_view() const { return false; }
  /// A `placed_term` as a `moved_term`, with which further views can merge. Otherwise null.
  [[nodiscard]] virtual TermPtr as_moved() const { return nullptr; }
  /// The term with each of its matrices of `rows` rows transposed, if that costs nothing.
  [[nodiscard]] virtual TermPtr transposed(std::int64_t /*rows*/) const { return nullptr; }

 private:
  Traits traits_;
};

/// a [batch..., M, K] times b [batch..., K, N].
[[nodiscard]] TermPtr matmul_term(Tensor a, Tensor b);

/// The same, with only those a[..., m, k] for which `present` [M, K] holds. Plain and slow.
[[nodiscard]] TermPtr masked_matmul_term(const Tensor& a, const Tensor& b, const Tensor& present);

/// One factor, or the product of two of one shape, added over the sorted `axes`.
[[nodiscard]] TermPtr axes_term(const std::vector<Tensor>& factors, const std::vector<int>& axes);

/// Moves the i-th run of `run` elements of `source` to run number `targets[i]` of a sum whose
/// last axis has `columns` elements. A negative target drops the run. Null if nothing is left.
[[nodiscard]] TermPtr moved_term(const TermPtr& source, std::int64_t run,
                                 const std::vector<std::int64_t>& targets, std::int64_t columns);

/// `source` as those `rows` of a taller sum.
[[nodiscard]] TermPtr placed_term(const TermPtr& source, Range rows);

[[nodiscard]] inline std::int64_t columns_of(const Shape& shape) {
  return shape.empty() ? 1 : shape.back();
}

}  // namespace goldshard
