// Residual sums, dropout and activation functions.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "verify/replay/parts.hpp"

namespace goldshard::replay {
namespace {

// Every activation is x · gate(x), with a gate between 0 and 1.
struct Gate {
  double value;
  double slope;
};

Gate gate_of(Activation activation, double x) {
  constexpr double root_2_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (activation == Activation::relu) return {x > 0 ? 1.0 : 0.0, 0};
  if (activation == Activation::gelu_erf)
    return {std::erfc(-x / std::numbers::sqrt2) / 2, root_2_over_pi / 2 * std::exp(-x * x / 2)};
  const bool is_silu = activation == Activation::silu;
  const double inner = is_silu ? x : 2 * root_2_over_pi * (x + 0.044715 * x * x * x);
  const double inner_slope = is_silu ? 1 : 2 * root_2_over_pi * (1 + 3 * 0.044715 * x * x);
  const double sigmoid = 1 / (1 + std::exp(-inner));
  return {sigmoid, sigmoid * (1 - sigmoid) * inner_slope};
}

// The product of all inputs but the first, which is x.
Tensor multiplier(const Values& in) {
  if (in.size() == 1) return ones({});
  return in.size() == 2 ? in[1] : times(in[1], in[2]);
}

// act(x) times the other inputs.
Node activated(const Step& step, std::vector<NodeId> inputs) {
  const Activation kind = step.setting.config.activation;
  const auto compute = [=](const Values& in) {
    return pointwise([=](double x, double by) { return x * gate_of(kind, x).value * by; }, in[0],
                     multiplier(in));
  };
  const auto spread = [=, p = step.precision](const Operands& at) {
    // GELU's gate is (1 + t) / 2, which keeps the absolute error of t even where it is near 0.
    const double gate_error = kind == Activation::silu || kind == Activation::relu ? 0 : 0.5;
    const auto of_element = [=](double y, double x, double by) {
      return in_quadrature(p.error_stddev(y, 4), p.error_stddev(x * by * gate_error),
                           p.error_stddev(0) * by,
                           p.error_stddev(x * x * gate_of(kind, x).slope * by, 4));
    };
    return pointwise(of_element, at.result, at.values[0], multiplier(at.values));
  };
  return {std::move(inputs), compute, spread};
}

// act'(x) times the other inputs.
Node slope(const Step& step, std::vector<NodeId> inputs) {
  const Activation kind = step.setting.config.activation;
  const auto compute = [=](const Values& in) {
    const auto of_element = [=](double x, double by) {
      const Gate gate = gate_of(kind, x);
      return (gate.value + x * gate.slope) * by;
    };
    return pointwise(of_element, in[0], multiplier(in));
  };
  const auto spread = [=, p = step.precision](const Operands& at) {
    const auto of_element = [=](double x, double x_spread, double by) {
      if (kind == Activation::relu && std::abs(x) < 4 * x_spread) return std::abs(by) / 2;
      // 1 - t² cancels, and is multiplied by x and by the inner slope until t rounds to 1.
      return p.error_stddev(by * in_quadrature(1, std::min(x * x / 2, 4.0)), 5);
    };
    return pointwise(of_element, at.values[0], at.spreads[0], multiplier(at.values));
  };
  return {.inputs = std::move(inputs),
          .compute = compute,
          .spread = spread,
          .reads_spreads = kind == Activation::relu};
}

}  // namespace

NodeId sum_of(Step& step, NodeId a, NodeId b) {
  // A fused kernel may add operands that it has not rounded as they were dumped.
  const auto spread = [p = step.precision](const Operands& at) {
    return pointwise(
        [=](double y, double u, double v) { return p.error_stddev(in_quadrature(y, u, v)); },
        at.result, at.values[0], at.values[1]);
  };
  return step.add({{a, b}, [](const Values& in) { return plus(in[0], in[1]); }, spread});
}

std::optional<NodeId> dropout_mask(Step& step, const std::string& name) {
  if (step.setting.recipe.dropout == 0) return std::nullopt;
  return step.given(name + ".dropout_mask");
}

NodeId masked(Step& step, NodeId x, std::optional<NodeId> mask) {
  if (!mask) return x;
  const auto compute = [scale = 1 / (1 - step.setting.recipe.dropout)](const Values& in) {
    return times(times(in[0], in[1]), scale);
  };
  return step.add({{x, *mask}, compute, step.roundings(3)});
}

Part dropout(Step& step, const std::string& name, NodeId x) {
  const std::optional<NodeId> mask = dropout_mask(step, name);
  return {masked(step, x, mask), [=, &step](NodeId dy) { return masked(step, dy, mask); }};
}

Junction activation(Step& step, const std::vector<NodeId>& inputs) {
  return {step.add(activated(step, inputs)), [=, &step](NodeId dy) -> std::vector<NodeId> {
            if (inputs.size() == 1) return {step.add(slope(step, {inputs[0], dy}))};
            return {step.add(slope(step, {inputs[0], inputs[1], dy})),
                    step.add(activated(step, {inputs[0], dy}))};
          }};
}

}  // namespace goldshard::replay
