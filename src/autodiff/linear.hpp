#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <goldshard/autodiff/variable.hpp>

namespace goldshard {

/// x [..., In], w [Out, In] and dy [..., Out].
enum class LinearOperand { input, weight, gradient };

/// The pieces of y = x wᵀ + b, for `linear` and for the layer that adds across ranks.
class LinearTerms {
 public:
  /// Throws InputError unless the shapes and dtypes fit. If the weight `is_transposed`, it is [In,
  /// Out].
  LinearTerms(const Variable& x, const Variable& weight, const std::optional<Variable>& bias,
              bool is_transposed = false);

  [[nodiscard]] Sum product() const;
  /// In the shape of the product.
  [[nodiscard]] Sum bias() const;
  /// Of x, the weight and any bias.
  [[nodiscard]] Gradients gradients(const Tensor& dy) const;

  /// What takes an operand's place in a product that sums over its axis `summed`, -1 or -2.
  std::function<Tensor(const Tensor&, LinearOperand, int summed)> quantize =
      [](const Tensor& x, LinearOperand, int) { return x; };

 private:
  // [Out, In]
  [[nodiscard]] Tensor weight() const;

  Tensor x_;
  std::function<Tensor()> w_;
  std::optional<Tensor> b_;
  bool is_transposed_;
  bool trains_weight_;
  Shape shape_;
};

/// The op that is made of those terms.
[[nodiscard]] Variable linear(const LinearTerms& terms, const std::vector<Variable>& inputs);

[[nodiscard]] inline std::vector<Variable> linear_inputs(const Variable& x, const Variable& weight,
                                                         const std::optional<Variable>& bias) {
  return bias ? std::vector{x, weight, *bias} : std::vector{x, weight};
}

}  // namespace goldshard
