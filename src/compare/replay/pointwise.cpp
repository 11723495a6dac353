// Sums, factors, caps, dropout and activation functions.

#include "compare/replay/parts.hpp"
#include "judge/ops/activations.hpp"

namespace goldshard::replay {
namespace {

// An entry that has no weights, forward and backward.
Replayed both_ways(Step& step, const Node& node, const std::vector<std::string>& gradients,
                   double inherited_share = 0) {
  return {step.add(node), [=, &step](NodeId dy) {
            Node backward = node;
            backward.inputs[upstream_name] = dy;
            backward.inherited_share = inherited_share;
            return step.add_results(backward, gradients);
          }};
}

}  // namespace

NodeId sum_of(Step& step, NodeId a, NodeId b, double terms) {
  // A fused kernel may add operands that it has not rounded as they were dumped.
  const auto stddev = [terms, p = step.precision](const OpCall& in, const Tensor& result) {
    return pointwise(
        [=](double y, double u, double v) { return p.error_stddev(in_quadrature(y, u, v), terms); },
        result, in["a"], in["b"]);
  };
  Node node = own_node(
      {{"a", a}, {"b", b}}, [](const OpCall& in) { return plus(in["a"], in["b"]); }, stddev);
  node.has_constants = false;
  return step.add(node);
}

Replayed replay(Step& step, const Site& site, const graph::Dropout&) {
  const double probability = step.setting.recipe.dropout;
  if (probability == 0) return {site.inputs[0], [](NodeId dy) { return NodeIds{dy}; }};
  const auto masked = [=, &step, mask = step.given(site.call.name + ".dropout_mask")](NodeId x) {
    const auto compute = [=](const OpCall& in) {
      return times(times(in["x"], in["mask"]), 1 / (1 - probability));
    };
    return step.add(own_node({{"x", x}, {"mask", mask}}, compute, step.roundings(3)));
  };
  return {masked(site.inputs[0]), [=](NodeId dy) { return NodeIds{masked(dy)}; }};
}

Replayed replay(Step& step, const Site& site, const graph::Activation& op) {
  const ActivationEntry& activation = find_activation(op.name);
  const double share = activation.is_switch ? 1 : 0;  // A few samples miss a rare change of sign.
  if (site.inputs.size() == 1) {
    return both_ways(step, entry_node(step.setting, plain_op(activation), {{"x", site.inputs[0]}}),
                     {"x.grad"}, share);
  }
  const Inputs inputs{{"gate", site.inputs[0]}, {"up", site.inputs[1]}};
  return both_ways(step, entry_node(step.setting, gated_op(activation), inputs),
                   {"gate.grad", "up.grad"}, share);
}

Replayed replay(Step& step, const Site& site, const GateClamp& clamp) {
  const Inputs inputs{{"gate", site.inputs[0]}, {"up", site.inputs[1]}};
  // A few samples miss that a value may lie on the other side of the limit.
  return both_ways(step, entry_node(step.setting, clamped_gate_op(clamp), inputs),
                   {"gate.grad", "up.grad"}, 1);
}

Replayed replay(Step& step, const Site& site, const graph::Add&) {
  return {sum_of(step, site.inputs[0], site.inputs[1]), [](NodeId dy) { return NodeIds{dy, dy}; }};
}

// The factor may be rounded too.
Replayed replay(Step& step, const Site& site, const graph::Scale& op) {
  const auto scaled = [&step, factor = op.factor_in(step.setting.recipe.dtype)](NodeId x) {
    return step.add(own_node(
        {{"x", x}}, [=](const OpCall& in) { return times(in["x"], factor); }, step.roundings(3)));
  };
  return {scaled(site.inputs[0]), [=](NodeId dy) { return NodeIds{scaled(dy)}; }};
}

Replayed replay(Step& step, const Site& site, const graph::Softcap& op) {
  Node node = entry_node(step.setting, softcap_op(), {{"x", site.inputs[0]}});
  node.call.settings.softcap = op.cap;
  return both_ways(step, node, {"x.grad"});
}

}  // namespace goldshard::replay
