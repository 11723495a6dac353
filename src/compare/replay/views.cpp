// Calls that only move values.
#include "compare/replay/parts.hpp"

namespace goldshard::replay {
namespace {

// [B, T, n · width] as [B, T, n, width], with one piece unless the parts take turns within each.
Tensor in_pieces(const Tensor& x, const graph::Call& part) {
  const bool by_head = std::get<graph::Part>(part.op).is_interleaved;
  return reshape(x, {x.size(0), x.size(1), by_head ? part.features.parts[0].count : 1, -1});
}

Tensor flat(const Tensor& x) {
  return reshape(x, {x.size(0), x.size(1), -1});
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::View&) {
  const auto moved = [&step](NodeId x, const graph::Features& from, const graph::Features& to) {
    return step.add({{x}, [=](const Values& in) { return to.arrange(from.flatten(in[0])); }});
  };
  const graph::Features& before = step.model.input(site.call).features;
  const graph::Features& after = site.call.features;
  return {moved(site.inputs[0], before, after),
          [=](NodeId dy) { return NodeIds{moved(dy, after, before)}; }};
}

Replayed replay(Step& step, const Site& site, const graph::Part& op) {
  const graph::Call& call = site.call;
  std::vector<std::int64_t> sizes(op.count, call.features.parts[0].width);
  for (int i = 0; i < op.count && !op.is_interleaved; ++i)
    sizes[i] = step.model.input(call).features.parts[i].size();
  const auto compute = [=, &call](const Values& in) {
    return flat(split(in_pieces(in[0], call), 3, sizes)[op.index]);
  };
  return {step.add({site.inputs, compute}), [](NodeId dy) { return NodeIds{dy}; }};
}

NodeId joined_parts(Step& step, const std::vector<Use>& parts) {
  NodeIds inputs;
  for (const Use& part : parts) inputs.push_back(part.dy);
  const auto compute = [&first = *parts[0].call](Values in) {
    for (Tensor& part : in) part = in_pieces(part, first);
    return flat(concatenate(in, 3));
  };
  return step.add({inputs, compute, step.roundings(1)});
}

}  // namespace goldshard::replay
