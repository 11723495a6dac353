// Activation functions, and softmax.

#include <numbers>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/nn/functions.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "judge/bounds/softmax.hpp"
#include "judge/ops/layers.hpp"

namespace goldshard {
namespace {

constexpr double sqrt_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

// An activation's value and slope, from steps that may each be stored.
struct Stepwise {
  DType dtype;

  struct Curve {
    Bounded value;
    Bounded slope;
  };

  [[nodiscard]] Bounded keep(const Bounded& x) const { return stored(x, dtype); }
  [[nodiscard]] Bounded times(double constant, const Bounded& x) const {
    return keep(bounds::held_as(constant, dtype) * x);
  }

  [[nodiscard]] Curve sigmoid(const Bounded& x) const {
    // Where the exponential overflows f16, the result is lost whole.
    const double least = dtype == DType::f16 ? 0x1.01p-16 : 0;
    const Bounded plain = (1 / keep(1 + keep(exp(-x)))).map([=](const bounds::Number& n) {
      const double square = n.value * n.value;
      return n.value < least ? bounds::Number{n.value, n.value, square, 0, square} : n;
    });
    // It may also be found in f32 as (1 + tanh(x / 2)) / 2, whose error is relative to 1.
    const Bounded s = with_errors(plain, 0.5 * tanh(Bounded(zeros(x.shape()))));
    return {s, keep(keep(s) * keep(1 - keep(s)))};
  }

  // x times a gate.
  [[nodiscard]] Curve gated(const Bounded& x, const Curve& gate) const {
    const Bounded open = keep(gate.value);
    return {x * open, keep(open) + keep(keep(x * gate.slope))};
  }

  [[nodiscard]] Curve silu(const Bounded& x) const { return gated(x, sigmoid(x)); }

  [[nodiscard]] Curve gelu(const Bounded& x) const {
    const Bounded z = times(std::numbers::sqrt2 / 2, x);
    return gated(x, {0.5 * (1 + keep(erf(z))),
                     times(sqrt_two_over_pi / 2, keep(keep(exp(-keep(square(z))))))});
  }

  [[nodiscard]] Curve gelu_tanh(const Bounded& x) const {
    constexpr double cubic = 0.044715;
    const Bounded x2 = keep(square(x));
    const Bounded t = keep(tanh(times(sqrt_two_over_pi, keep(x + times(cubic, keep(x2 * x))))));
    const Bounded inner = times(sqrt_two_over_pi, keep(1 + times(3 * cubic, x2)));
    return gated(x, {0.5 * (1 + t), keep(0.5 * keep(1 - keep(square(t))) * inner)});
  }
};

// Autograd scales each step, so any may fall below the dtype's range, and then be multiplied by x.
Bounded underflow(const OpCall& call, const char* x) {
  return bounds::stored(0.0, call.dtype) * Bounded(abs(cast(call[x], DType::f32)) + 2);
}

template <auto curve>
Results activation_formula(const OpCall& call) {
  const auto [out, slope] = (Stepwise{call.dtype}.*curve)(Bounded(call["x"]));
  if (!call.has(upstream_name)) return {{"out", out}};
  return {{"out", out},
          {"x.grad", with_errors(Bounded(call[upstream_name]) * slope, underflow(call, "x"))}};
}

Results softmax_formula(const OpCall& call) {
  if (call["x"].numel() == 0) return {};
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const Bounded p = bounds::Softmax(Bounded(call["x"]), call.dtype).shares();
  if (!call.has(upstream_name)) return {{"out", p}};
  const Bounded dy(call[upstream_name]);
  const Bounded weighted = keep(keep(p) * dy);
  return {{"out", p},
          {"x.grad",
           with_errors(keep(p) * keep(dy - keep(row_sum(weighted))), keep(exactly(weighted)))}};
}

template <Variable (*activation)(const Variable&)>
NamedTensors run_gated(const OpCall& call, const Group& world) {
  return differentiate(call, call.dtype, [&](const Variables& inputs) {
    const auto own = [&](const char* name) {
      return own_rows(reshape(inputs.at(name), {call[name].numel()}), world);
    };
    const Variable gate = own("gate");
    return reshape(gather_from_region(activation(gate) * own("up"), world, 0), call["up"].shape());
  });
}

Results swiglu_formula(const OpCall& call) {
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const Bounded up(call["up"]);
  const auto [value, slope] = Stepwise{call.dtype}.silu(Bounded(call["gate"]));
  const Bounded active = keep(value);
  if (!call.has(upstream_name)) return {{"out", active * up}};
  const Bounded dy(call[upstream_name]);
  return {{"out", active * up},
          {"gate.grad", with_errors(keep(dy * up) * slope, underflow(call, "gate"))},
          {"up.grad", dy * active}};
}

OpMistakes swiglu_mistakes(const OpCall&, const NamedTensors&) {
  return {{cause::permuted, "gate and up change places",
           [](OpCall call) {
             std::swap(call.inputs.at("gate"), call.inputs.at("up"));
             return run_gated<silu>(call, Group());
           }},
          {cause::other_activation, "the gate goes through GELU",
           [](const OpCall& call) { return run_gated<gelu>(call, Group()); }},
          {cause::other_activation, "the gate goes through GELU, approximated with tanh",
           [](const OpCall& call) { return run_gated<gelu_tanh>(call, Group()); }}};
}

template <Variable (*function)(const Variable&)>
NamedTensors run_unary(const OpCall& call, const Group& world) {
  return run_by_rows(call, world, [](const Variables& mine) { return function(mine.at("x")); });
}

template <Variable (*other)(const Variable&)>
OpMistakes other_gelu(const OpCall&, const NamedTensors&) {
  return {{cause::other_activation,
           other == gelu ? "GELU is computed with erf" : "GELU is approximated with tanh",
           [](const OpCall& call) { return run_unary<other>(call, Group()); }, true}};
}

template <Variable (*function)(const Variable&)>
Op unary(std::string name, std::string summary, Results (*formula)(const OpCall&),
         decltype(Op::mistakes) mistakes = nullptr, const std::string& shape = "...") {
  return {
      std::move(name), std::move(summary),  {{"x", shape}, optional_input(upstream_name, shape)},
      {"--out-dtype"}, run_unary<function>, formula,
      mistakes};
}

}  // namespace

std::vector<Op> activation_ops() {
  return {
      unary<relu>("relu", "max(x, 0)", exact),
      unary<sigmoid>("sigmoid", "1 / (1 + exp(-x))", activation_formula<&Stepwise::sigmoid>),
      unary<silu>("silu", "x sigmoid(x)", activation_formula<&Stepwise::silu>),
      unary<gelu>("gelu", "With erf", activation_formula<&Stepwise::gelu>, other_gelu<gelu_tanh>),
      unary<gelu_tanh>("gelu_tanh", "GPT-2's approximation",
                       activation_formula<&Stepwise::gelu_tanh>, other_gelu<gelu>),
      unary<softmax>("softmax", "Over the last axis", softmax_formula, nullptr, "..., N"),
      {"swiglu",
       "silu(gate) times up",
       {{"gate", "..."}, {"up", "..."}, optional_input(upstream_name, "...")},
       {"--out-dtype"},
       run_gated<silu>,
       swiglu_formula,
       swiglu_mistakes},
  };
}

}  // namespace goldshard
