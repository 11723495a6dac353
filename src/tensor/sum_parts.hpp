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

  /// Lets go of the operands if they take much more memory than exact totals would. That changes
  /// no bit of any result, but costs what adding every element exactly costs.
  static void fold_if_heavy(Sum& sum);
};

}  // namespace goldshard
