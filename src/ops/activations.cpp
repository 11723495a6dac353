// Activation functions, and softmax.

#include <numbers>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/functions.hpp>

#include "ops/layers.hpp"

namespace goldshard {
namespace {

constexpr double sqrt_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

Results with_slope(const OpCall& call, const Bounded& out, const Bounded& slope) {
  if (!call.has(upstream_name)) return {{"out", out}};
  return {{"out", out}, {"x.grad", Bounded(call[upstream_name]) * slope}};
}

Results sigmoid_formula(const OpCall& call) {
  const Bounded s = 1 / (1 + exp(-Bounded(call["x"])));
  const Bounded kept = stored(s, call.dtype);
  return with_slope(call, s, stored(kept * stored(1 - kept, call.dtype), call.dtype));
}

Results silu_formula(const OpCall& call) {
  const Bounded x(call["x"]);
  const Bounded s = 1 / (1 + exp(-x));
  return with_slope(call, x * s, s * (1 + x * (1 - s)));
}

Results gelu_formula(const OpCall& call) {
  const Bounded x(call["x"]);
  const Bounded cdf = 0.5 * (1 + erf(x * (std::numbers::sqrt2 / 2)));
  return with_slope(call, x * cdf, cdf + x * (sqrt_two_over_pi / 2 * exp(-0.5 * (x * x))));
}

Results gelu_tanh_formula(const OpCall& call) {
  constexpr double cubic = 0.044715;
  const Bounded x(call["x"]);
  const Bounded t = tanh(sqrt_two_over_pi * (x + cubic * (x * x * x)));
  const Bounded inner_slope = sqrt_two_over_pi * (1 + 3 * cubic * (x * x));
  return with_slope(call, 0.5 * x * (1 + t), 0.5 * ((1 + t) + x * (1 - t * t) * inner_slope));
}

Results softmax_formula(const OpCall& call) {
  const Bounded p = softmax(Bounded(call["x"]));
  if (!call.has(upstream_name)) return {{"out", p}};
  const Bounded kept = stored(p, call.dtype);
  const Bounded weighted = stored(kept * Bounded(call[upstream_name]), call.dtype);
  return {{"out", p}, {"x.grad", weighted - kept * row_sum(weighted)}};
}

template <Variable (*function)(const Variable&)>
Op unary(std::string name, std::string summary, Results (*formula)(const OpCall&),
         double bytes_to_judge = 180, const std::string& shape = "...") {
  const auto run = [](const OpCall& call, const Group& world) {
    return run_by_rows(call, world, [](const Variables& mine) { return function(mine.at("x")); });
  };
  return {std::move(name),
          std::move(summary),
          {{"x", shape}, optional_input(upstream_name, shape)},
          {"--out-dtype"},
          run,
          formula,
          bytes_to_judge};
}

}  // namespace

std::vector<Op> activation_ops() {
  return {
      unary<relu>("relu", "max(x, 0)", exact, 50),
      unary<sigmoid>("sigmoid", "1 / (1 + exp(-x))", sigmoid_formula),
      unary<silu>("silu", "x sigmoid(x)", silu_formula),
      unary<gelu>("gelu", "With erf", gelu_formula),
      unary<gelu_tanh>("gelu_tanh", "GPT-2's approximation", gelu_tanh_formula, 270),
      unary<softmax>("softmax", "Over the last axis", softmax_formula, 180, "..., N"),
  };
}

}  // namespace goldshard
