// Calls that only move values.
#include "compare/replay/parts.hpp"

namespace goldshard::replay {
namespace {

// [B, T, n · width] as [B, T, n, width], with one piece unless the parts take turns within each.
Tensor in_pieces(const Tensor& x, const graph::Call& part) {
  const bool by_head = std::get<graph::Part>(part.op).is_interleaved;
  return reshape(x, {x.size(0), x.size(1), by_head ? part.features.parts[0].count : 1, -1});
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::View&) {
  const auto viewed = [&step](NodeId x, const graph::Features& from, const graph::Features& to) {
    return step.add(moved(x, [=](const Tensor& t) { return to.arrange(from.flatten(t)); }));
  };
  const graph::Features& before = step.model.input(site.call).features;
  const graph::Features& after = site.call.features;
  return {viewed(site.inputs[0], before, after),
          [=](NodeId dy) { return NodeIds{viewed(dy, after, before)}; }};
}

Replayed replay(Step& step, const Site& site, const graph::Part& op) {
  const graph::Call& call = site.call;
  const auto own = [=, &call](const Tensor& fused) {
    return flat(split(in_pieces(fused, call), 3, op.widths)[op.index]);
  };
  return {step.add(moved(site.inputs[0], own)), [](NodeId dy) { return NodeIds{dy}; }};
}

NodeId joined_parts(Step& step, const std::vector<Use>& parts) {
  Inputs inputs;
  for (const Use& part : parts) inputs[std::to_string(inputs.size())] = part.dy;
  const auto compute = [&first = *parts[0].call](const OpCall& in) {
    std::vector<Tensor> pieces;
    for (const auto& [index, part] : in.inputs) pieces.push_back(in_pieces(part, first));
    return flat(concatenate(pieces, 3));
  };
  Node node = own_node(inputs, compute, step.roundings(1));
  node.has_constants = false;
  return step.add(node);
}

}  // namespace goldshard::replay
