#pragma once

#include <optional>
#include <vector>

#include <goldshard/tensor/sum.hpp>

namespace goldshard {

using detail::SumParts;

/// What the library's other layers may do with the terms of a `Sum`.
struct detail::SumParts {
  /// The groups over which rounding `sum` is collective.
  [[nodiscard]] static const std::vector<GroupRef>& groups(const Sum& sum) { return sum.groups_; }

  [[nodiscard]] static Sum of(Shape shape, std::shared_ptr<const Term> term) {
    return {std::move(shape), std::move(term)};
  }
  [[nodiscard]] static std::vector<std::shared_ptr<const Term>> terms(const Sum& sum);

  /// This rank's total of the terms that are not partial over `group`, unless it has none.
  [[nodiscard]] static std::optional<Tensor> common_part(const Sum& sum, const GroupRef& group);

  /// Whether it is one tensor, which rounds to itself.
  [[nodiscard]] static bool is_rounded(const Sum& sum) { return sum.rounded_.has_value(); }
  /// Such a sum, whose -0s stay -0 even among terms for other elements. They stand for negative
  /// totals that have underflowed, whereas a total of exactly zero would round to +0.
  [[nodiscard]] static Sum keeping_underflow(const Sum& sum);

  /// Whether its operands take more than `share` of the memory that folding it would.
  [[nodiscard]] static bool is_heavy(const Sum& sum, double share = 1);
  static void fold_if_heavy(Sum& sum) {
    if (is_heavy(sum)) sum = sum.folded();
  }

  /// For travel, as [planes, shape...]: tensors that add up to the terms that count on this rank.
  /// A single plane is an ordinary tensor.
  [[nodiscard]] static Tensor planes(const Sum& sum);
  [[nodiscard]] static Sum from_planes(const Tensor& planes);
};

}  // namespace goldshard
