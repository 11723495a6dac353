// gpt-oss's gate, as an entry like those of the op table.

#include <algorithm>
#include <cmath>

#include "compare/replay/parts.hpp"
#include "judge/ops/activations.hpp"
#include "judge/ops/layers.hpp"

namespace goldshard::replay {
namespace {

// Within reach of a bound, the kernel's input may lie on its other side. That is too rare for
// samples to show, so only this uses the σ that the input comes with.
Curve clamped(const OpCall& call, const std::string& input, double low, double high) {
  using bounds::Number;
  // The kernel may hold the bound in its dtype.
  const double lost = std::abs(cast(full({}, high), call.dtype).item() - high);
  const auto beyond = [=](const Number& n) { return std::max(n.value - high, low - n.value); };
  const auto value = [=](Number n) {
    if (beyond(n) > reach(n)) n = {n.value, lost, lost * lost, 0, lost * lost};
    n.value = std::clamp(n.value, low, high);
    return n;
  };
  // The chance falls with the distance, but not so far that a change of sides is an outlier.
  const auto slope = [=](const Number& n) {
    const double gap = std::abs(beyond(n)) - lost;
    const double passes = beyond(n) > 0 ? 0 : 1;
    if (!(gap < reach(n))) return Number{passes};
    return Number{passes, 1, gap < std::sqrt(n.variance) ? 0.25 : 1.0 / 12};
  };
  return {stored(Bounded(call[input]), call.dtype).map(value), call.operand(input).map(slope)};
}

Results formula_of(const OpCall& call, const GateClamp& clamp) {
  const Steps s{call.dtype};
  const Curve g = clamped(call, "gate", -HUGE_VAL, clamp.limit);
  const Curve u = clamped(call, "up", -clamp.limit, clamp.limit);
  const Curve open = find_activation("sigmoid").curve(s, s.times(clamp.alpha, g.value));
  const Bounded gated = s.keep(g.value * s.keep(open.value));
  const Bounded shifted = s.keep(u.value + 1);
  if (!call.has(upstream_name)) return {{"out", shifted * gated}};
  const Bounded dy = s.keep(Bounded(call[upstream_name]));
  const Bounded dgated = s.keep(dy * shifted);
  const Bounded through_sigmoid =
      s.times(clamp.alpha, s.keep(s.keep(dgated * g.value) * open.slope));
  return {{"out", shifted * gated},
          {"gate.grad", (s.keep(dgated * s.keep(open.value)) + through_sigmoid) * g.slope},
          {"up.grad", dy * gated * u.slope}};
}

auto run_with(const GateClamp& clamp) {
  return [=](const OpCall& call, const Group&) {
    return differentiate(call, call.dtype, [&](const Variables& inputs) {
      return clamped_swiglu(inputs.at("gate"), inputs.at("up"), clamp);
    });
  };
}

}  // namespace

Op clamped_gate_op(const GateClamp& clamp) {
  Op op = gated_op(find_activation("silu"));
  const auto same = [](OpCall&) {};
  const Mistakes mistakes{
      wrong_call(op.run, cause::other_activation, "the gate is a plain SwiGLU", same),
      wrong_call(run_with({HUGE_VAL, clamp.alpha}), cause::missing_cap,
                 "gate and up are not clamped", same),
      wrong_call(run_with({clamp.limit, 1}), cause::other_activation,
                 "the gate's sigmoid lacks its factor alpha", same),
      wrong_call(run_with(clamp), cause::permuted, "gate and up change places",
                 [](OpCall& call) { std::swap(call.inputs.at("gate"), call.inputs.at("up")); })};
  op.name = "the clamped gate";
  op.run = run_with(clamp);
  op.formula = [=](const OpCall& call) { return formula_of(call, clamp); };
  op.mistakes = [=](const OpCall&, const NamedTensors&) { return Mistakes(mistakes); };
  return op;
}

}  // namespace goldshard::replay
