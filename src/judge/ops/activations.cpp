// Activation functions, and softmax.
#include "judge/ops/activations.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"
#include "judge/bounds/softmax.hpp"
#include "judge/ops/layers.hpp"

namespace goldshard {
namespace {

using bounds::Number;

constexpr double sqrt_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

// Within reach of 0, the kernel's x may have the other sign.
Curve relu_curve(const Steps&, const Bounded& x) {
  return {x.map([](Number n) {
            const bool is_blocked = n.value + reach(n) < 0;
            n.value = std::max(n.value, 0.0);
            return is_blocked ? Number{} : n;
          }),
          x.map([](const Number& n) {
            const double may_flip = std::abs(n.value) < reach(n) && n.value != 0 ? 1 : 0;
            return Number{n.value > 0 ? 1.0 : 0, may_flip, may_flip / 4};
          })};
}

Curve sigmoid_curve(const Steps& s, const Bounded& x) {
  // Where the exponential overflows f16, the result is lost whole.
  const double least = s.dtype == DType::f16 ? 0x1.01p-16 : 0;
  // Further down, f32 has only zero for the result, and the exponential's variance overflows.
  const Bounded floored =
      x.carried([](const Number& n) { return n.value + reach(n) < -110 ? Number{-110} : n; });
  const Bounded plain = (1 / s.keep(1 + s.keep(exp(-floored)))).carried([=](const Number& n) {
    // An x that is uncertain by hundreds overflows too. The result then lies anywhere in [0, 1].
    if (!(n.worst + n.variance < HUGE_VAL)) return Number{n.value, 1, 0.25};
    const double square = n.value * n.value;
    return n.value < least ? Number{n.value, n.value, square, 0, square} : n;
  });
  // It may also be found in f32 as (1 + tanh(x / 2)) / 2, whose error is relative to 1.
  const Bounded y = with_errors(plain, 0.5 * tanh(Bounded(zeros({}))));
  const Bounded kept = s.keep(y);
  return {y, s.keep(kept * s.keep(1 - kept))};
}

// x times a gate.
Curve self_gated(const Steps& s, const Bounded& x, const Curve& gate) {
  const Bounded open = s.keep(gate.value);
  return {x * open, s.keep(open) + s.keep(s.keep(x * gate.slope))};
}

Curve silu_curve(const Steps& s, const Bounded& x) {
  return self_gated(s, x, sigmoid_curve(s, x));
}

Curve gelu_curve(const Steps& s, const Bounded& x) {
  const Bounded z = s.times(std::numbers::sqrt2 / 2, x);
  const Bounded bell = s.keep(s.keep(exp(-s.keep(square(z)))));
  return self_gated(s, x, {0.5 * (1 + s.keep(erf(z))), s.times(sqrt_two_over_pi / 2, bell)});
}

Curve gelu_tanh_curve(const Steps& s, const Bounded& x) {
  constexpr double cubic = 0.044715;
  const Bounded x2 = s.keep(square(x));
  const Bounded inner = s.times(sqrt_two_over_pi, s.keep(x + s.times(cubic, s.keep(x2 * x))));
  const Bounded inner_slope = s.times(sqrt_two_over_pi, s.keep(1 + s.times(3 * cubic, x2)));
  const Bounded t = s.keep(tanh(inner));
  return self_gated(s, x,
                    {0.5 * (1 + t), s.keep(0.5 * s.keep(1 - s.keep(square(t))) * inner_slope)});
}

Curve softplus_curve(const Steps& s, const Bounded& x) {
  const Bounded below = log(s.keep(1 + s.keep(exp(x))));
  return {select(greater(x.value(), 20), x, below), s.keep(sigmoid_curve(s, x).value)};
}

// Autograd scales each step, so any may fall below the dtype's range, and then be multiplied by x.
Bounded with_underflow(const Bounded& gradient, DType dtype, const Tensor& x) {
  return with_errors(gradient, bounds::stored(0.0, dtype) * Bounded(abs(cast(x, DType::f32)) + 2));
}

Results plain_formula(const OpCall& call, const Curve& curve) {
  if (!call.has(upstream_name)) return {{"out", curve.value}};
  return {
      {"out", curve.value},
      {"x.grad", with_underflow(call.operand(upstream_name) * curve.slope, call.dtype, call["x"])}};
}

Results softmax_formula(const OpCall& call) {
  if (call["x"].numel() == 0) return {};
  const Steps s{call.dtype};
  const Bounded p = bounds::Softmax(call.operand("x"), call.dtype).shares();
  if (!call.has(upstream_name)) return {{"out", p}};
  const Bounded dy = call.operand(upstream_name);
  const Bounded weighted = s.keep(s.keep(p) * dy);
  const Bounded centred = s.keep(dy - s.keep(row_sum(weighted)));
  return {{"out", p}, {"x.grad", with_errors(s.keep(p) * centred, s.keep(exactly(weighted)))}};
}

Op unary(const std::string& name, const std::string& summary, Variable (*layer)(const Variable&),
         const std::string& shape) {
  return {.name = name,
          .summary = summary,
          .inputs = {{"x", shape}, optional_input(upstream_name, shape)},
          .options = {"--out-dtype"},
          .run = [=](const OpCall& call, const Group& world) {
            return run_by_rows(call, world,
                               [=](const Variables& mine) { return layer(mine.at("x")); });
          }};
}

// The entry that `make` gives for each other activation, in the place of the right one.
Mistakes other_activations(const ActivationEntry& right, Op (*make)(const ActivationEntry&)) {
  Mistakes all;
  for (const ActivationEntry& other : all_activations()) {
    if (other.name == right.name) continue;
    all.push_back(wrong_call(make(other).run, cause::other_activation,
                             text("the activation is ", other.name, ", and not ", right.name),
                             [](OpCall&) {}));
    all.back().is_telltale = other.name == right.twin;
  }
  return all;
}

}  // namespace

const std::vector<ActivationEntry>& all_activations() {
  static const std::vector<ActivationEntry> table{
      {.name = "relu",
       .summary = "max(x, 0)",
       .config_names = {"relu"},
       .layer = relu,
       .curve = relu_curve,
       .is_switch = true},
      {"sigmoid", "1 / (1 + exp(-x))", {"sigmoid"}, sigmoid, sigmoid_curve},
      {"silu", "x sigmoid(x)", {"silu", "swish"}, silu, silu_curve},
      {"gelu", "With erf", {"gelu", "gelu_python"}, gelu, gelu_curve, "gelu_tanh"},
      {"gelu_tanh",
       "GPT-2's approximation",
       {"gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"},
       gelu_tanh,
       gelu_tanh_curve,
       "gelu"},
      {"softplus", "log(1 + exp(x)), and x above 20", {"softplus"}, softplus, softplus_curve},
  };
  return table;
}

const ActivationEntry& find_activation(const std::string& name) {
  for (const ActivationEntry& activation : all_activations()) {
    if (activation.name == name) return activation;
  }
  throw Error("there is no activation " + name);
}

Op plain_op(const ActivationEntry& activation) {
  Op op = unary(activation.name, activation.summary, activation.layer, "...");
  op.formula = [&](const OpCall& call) {
    if (activation.is_switch && !call.placement.dtype) return Results();
    return plain_formula(call, activation.curve({call.dtype}, call.operand("x")));
  };
  op.mistakes = [&](const OpCall&, const NamedTensors&) {
    return other_activations(activation, plain_op);
  };
  return op;
}

Results gated_formula(const ActivationEntry& activation, const Steps& steps, const Bounded& gate,
                      const Bounded& up, const std::optional<Bounded>& dy) {
  const auto [value, slope] = activation.curve(steps, gate);
  const Bounded active = steps.keep(value);
  if (!dy) return {{"out", active * up}};
  return {{"out", active * up},
          {"gate.grad", with_underflow(steps.keep(*dy * up) * slope, steps.dtype, gate.value())},
          {"up.grad", *dy * active}};
}

Op gated_op(const ActivationEntry& activation) {
  const auto run = [&](const OpCall& call, const Group& world) {
    return differentiate(call, call.dtype, [&](const Variables& inputs) {
      const auto own = [&](const char* name) {
        return own_rows(reshape(inputs.at(name), {call[name].numel()}), world);
      };
      const Variable gate = own("gate");
      return reshape(gather_from_region(activation.layer(gate) * own("up"), world, 0),
                     call["up"].shape());
    });
  };
  const auto mistakes = [&, run](const OpCall&, const NamedTensors&) {
    Mistakes all = other_activations(activation, gated_op);
    all.push_back(wrong_call(run, cause::permuted, "gate and up change places", [](OpCall& call) {
      std::swap(call.inputs.at("gate"), call.inputs.at("up"));
    }));
    return all;
  };
  return {activation.name == "silu" ? "swiglu" : "gated " + activation.name,
          activation.name + "(gate) times up",
          {{"gate", "..."}, {"up", "..."}, optional_input(upstream_name, "...")},
          {"--out-dtype"},
          run,
          [&](const OpCall& call) {
            const auto dy =
                call.has(upstream_name) ? std::optional(call.operand(upstream_name)) : std::nullopt;
            return gated_formula(activation, {call.dtype}, call.operand("gate"), call.operand("up"),
                                 dy);
          },
          mistakes};
}

Curve soft_cap(const Steps& s, const Bounded& x, double cap) {
  const Bounded t = s.keep(tanh(s.keep(x / cap)));
  return {cap * t, s.keep(1 - square(t))};
}

Op softcap_op() {
  Op op = unary("the soft cap", "", nullptr, "...");
  op.run = [](const OpCall& call, const Group& world) {
    return run_by_rows(call, world, [&](const Variables& mine) {
      const std::optional<double> cap = call.settings.softcap;
      return cap ? softcap(mine.at("x"), *cap) : mine.at("x");
    });
  };
  op.formula = [](const OpCall& call) {
    // Autograd stores the gradient times the cap, and then divides it.
    const Steps s{call.dtype};
    const auto [value, slope] = soft_cap(s, call.operand("x"), call.settings.softcap.value());
    return plain_formula(call, {value, s.keep(s.keep(slope))});
  };
  op.mistakes = [run = op.run](const OpCall&, const NamedTensors&) {
    return Mistakes{without_cap(run)};
  };
  return op;
}

std::vector<Op> activation_ops() {
  std::vector<Op> ops;
  for (const ActivationEntry& activation : all_activations()) ops.push_back(plain_op(activation));
  ops.push_back(unary("softmax", "Over the last axis", softmax, "..., N"));
  ops.back().formula = softmax_formula;
  ops.push_back(gated_op(find_activation("silu")));
  return ops;
}

}  // namespace goldshard
