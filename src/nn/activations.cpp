#include <numbers>

#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/pointwise.hpp"
#include "nn/softmax.hpp"

namespace goldshard {
namespace {

constexpr double sqrt_half = std::numbers::sqrt2 / 2;
constexpr double sqrt_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double cubic = 0.044715;

}  // namespace

Variable relu(const Variable& x) {
  return record("relu", maximum(x.value(), 0), {x}, [x = x.value()](const Tensor& dy) {
    return Gradients{Sum(select(greater(x, 0), dy, 0))};
  });
}

Variable silu(const Variable& input) {
  const Tensor wide = widened("silu", input.value());
  const Tensor s = sigmoid(wide);
  return pointwise("silu", input, wide * s, [s](const Tensor& x) { return s * (1 + x * (1 - s)); });
}

Variable gelu(const Variable& input) {
  const Tensor wide = widened("gelu", input.value());
  const Tensor cdf = 0.5 * (1 + erf(wide * sqrt_half));
  return pointwise("gelu", input, wide * cdf, [cdf](const Tensor& x) {
    return cdf + x * (sqrt_two_over_pi / 2 * exp(-0.5 * (x * x)));
  });
}

Variable gelu_tanh(const Variable& input) {
  const Tensor wide = widened("gelu_tanh", input.value());
  const Tensor t = tanh(sqrt_two_over_pi * (wide + cubic * (wide * wide * wide)));
  return pointwise("gelu_tanh", input, 0.5 * wide * (1 + t), [t](const Tensor& x) {
    const Tensor inner_slope = sqrt_two_over_pi * (1 + 3 * cubic * (x * x));
    return 0.5 * ((1 + t) + x * (1 - t * t) * inner_slope);
  });
}

Variable softmax(const Variable& x) {
  const Tensor p = probabilities(widened("softmax", x.value()));
  return record("softmax", cast(p, x.dtype()), {x}, [p](const Tensor& dy) {
    return Gradients{Sum::product(p, centered_gradient(p, widened("softmax", dy)))};
  });
}

}  // namespace goldshard
