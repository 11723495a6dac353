// Sums, factors, caps, dropout and activation functions.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

using graph::Activation;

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
Node activated(const Step& step, Activation kind, NodeIds inputs) {
  const auto compute = [=](const Values& in) {
    return pointwise([=](double x, double by) { return x * gate_of(kind, x).value * by; }, in[0],
                     multiplier(in));
  };
  const auto error_stddev = [=, p = step.precision](const Operands& at) {
    // GELU's gate is (1 + t) / 2, which keeps the absolute error of t even where it is near 0.
    const double gate_error = kind == Activation::silu || kind == Activation::relu ? 0 : 0.5;
    const auto of_element = [=](double y, double x, double by) {
      return in_quadrature(p.error_stddev(y, 4), p.error_stddev(x * by * gate_error),
                           p.error_stddev(0) * by,
                           p.error_stddev(x * x * gate_of(kind, x).slope * by, 4));
    };
    return pointwise(of_element, at.result, at.values[0], multiplier(at.values));
  };
  return {std::move(inputs), compute, error_stddev};
}

// act'(x) times the other inputs.
Node slope(const Step& step, Activation kind, NodeIds inputs) {
  const auto compute = [=](const Values& in) {
    const auto of_element = [=](double x, double by) {
      const Gate gate = gate_of(kind, x);
      return (gate.value + x * gate.slope) * by;
    };
    return pointwise(of_element, in[0], multiplier(in));
  };
  const auto error_stddev = [=, p = step.precision](const Operands& at) {
    const auto of_element = [=](double x, double x_stddev, double by) {
      if (kind == Activation::relu && std::abs(x) < 4 * x_stddev) return std::abs(by) / 2;
      // 1 - t² cancels, and is multiplied by x and by the inner slope until t rounds to 1.
      return p.error_stddev(by * in_quadrature(1, std::min(x * x / 2, 4.0)), 5);
    };
    return pointwise(of_element, at.values[0], at.error_stddevs[0], multiplier(at.values));
  };
  return {.inputs = std::move(inputs),
          .compute = compute,
          .error_stddev = error_stddev,
          .reads_stddevs = kind == Activation::relu};
}

// What passes a cap of x: 1 - t², with t = tanh(x / cap). Its inputs are dy and x.
Node cap_gradient(const Step& step, double cap, NodeIds inputs) {
  const auto compute = [=](const Values& in) {
    return pointwise([=](double dy, double x) { return dy / square(std::cosh(x / cap)); }, in[0],
                     in[1]);
  };
  // 1 - t² keeps the absolute error of t², in which t has been rounded twice.
  const auto error_stddev = [=, p = step.precision](const Operands& at) {
    const auto of_element = [=](double dx, double dy) {
      return in_quadrature(p.error_stddev(dx, 4), p.error_stddev(2 * (dy - dx), 3));
    };
    return pointwise(of_element, at.result, at.values[0]);
  };
  return {std::move(inputs), compute, error_stddev};
}

}  // namespace

NodeId sum_of(Step& step, NodeId a, NodeId b, double terms) {
  // A fused kernel may add operands that it has not rounded as they were dumped.
  const auto error_stddev = [terms, p = step.precision](const Operands& at) {
    return pointwise(
        [=](double y, double u, double v) { return p.error_stddev(in_quadrature(y, u, v), terms); },
        at.result, at.values[0], at.values[1]);
  };
  return step.add({{a, b}, [](const Values& in) { return plus(in[0], in[1]); }, error_stddev});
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

Replayed replay(Step& step, const Site& site, const graph::Dropout&) {
  const std::optional<NodeId> mask = dropout_mask(step, site.call.name);
  return {masked(step, site.inputs[0], mask),
          [=, &step](NodeId dy) { return NodeIds{masked(step, dy, mask)}; }};
}

Replayed replay(Step& step, const Site& site, Activation op) {
  return {step.add(activated(step, op, site.inputs)), [op, in = site.inputs, &step](NodeId dy) {
            if (in.size() == 1) return NodeIds{step.add(slope(step, op, {in[0], dy}))};
            return NodeIds{step.add(slope(step, op, {in[0], in[1], dy})),
                           step.add(activated(step, op, {in[0], dy}))};
          }};
}

Replayed replay(Step& step, const Site& site, const graph::Add&) {
  return {sum_of(step, site.inputs[0], site.inputs[1]), [](NodeId dy) { return NodeIds{dy, dy}; }};
}

// The factor may be rounded too.
Replayed replay(Step& step, const Site& site, const graph::Scale& op) {
  const auto scaled = [&step, factor = op.factor_in(step.setting.recipe.dtype)](NodeId x) {
    return step.add(
        {{x}, [=](const Values& in) { return times(in[0], factor); }, step.roundings(3)});
  };
  return {scaled(site.inputs[0]), [=](NodeId dy) { return NodeIds{scaled(dy)}; }};
}

Replayed replay(Step& step, const Site& site, const graph::Softcap& op) {
  const Mistake uncapped{cause::missing_cap, text("the soft cap of ", op.cap, " is left out"),
                         [](const Values& in, const Share&) { return in[0]; }};
  const auto compute = [cap = op.cap](const Values& in) {
    return pointwise([=](double x) { return cap * std::tanh(x / cap); }, in[0]);
  };
  return {step.add({site.inputs, compute, step.roundings(3), {uncapped}}), [=, &step](NodeId dy) {
            Node node = cap_gradient(step, op.cap, {dy, site.inputs[0]});
            node.mistakes.push_back(uncapped);
            return NodeIds{step.add(node)};
          }};
}

}  // namespace goldshard::replay
