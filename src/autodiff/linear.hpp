#pragma once

#include <optional>
#include <vector>

#include <goldshard/autodiff/variable.hpp>

namespace goldshard {

/// The pieces of y = x wᵀ + b, for `linear` and for the layer that adds across ranks.
class LinearTerms {
 public:
  /// Throws InputError unless the shapes and dtypes fit.
  LinearTerms(const Variable& x, const Variable& weight, const std::optional<Variable>& bias);

  [[nodiscard]] Sum product() const;
  /// In the shape of the product.
  [[nodiscard]] Sum bias() const;
  /// Of x, the weight and any bias.
  [[nodiscard]] Gradients gradients(const Tensor& dy) const;

 private:
  Tensor x_;
  Tensor w_;
  std::optional<Tensor> b_;
};

[[nodiscard]] inline std::vector<Variable> linear_inputs(const Variable& x, const Variable& weight,
                                                         const std::optional<Variable>& bias) {
  return bias ? std::vector{x, weight, *bias} : std::vector{x, weight};
}

}  // namespace goldshard
