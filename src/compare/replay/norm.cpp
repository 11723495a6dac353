// The entries `layer_norm` and `rms_norm`.

#include "compare/replay/parts.hpp"

namespace goldshard::replay {
namespace {

// Every input and result has the features as its last axis.
void add_local_statistic(Node& node, graph::Features features) {
  features.is_split = true;
  const auto by_shard = [=, right = node.run](const OpCall& in) {
    const DumpedRank& rank = in.placement.rank;
    std::map<std::string, std::vector<Tensor>> shards;
    for (int index = 0; index < rank.layout.tp; ++index) {
      const Range own = features.held(rank.layout, rank.peer(Axis::tensor, index).rank).front();
      if (own.size() == 0) continue;
      OpCall part = in;
      for (auto& [name, x] : part.inputs) x = slice(x, -1, own);
      for (const auto& [name, y] : right(part)) shards[name].push_back(y);
    }
    NamedTensors results;
    for (const auto& [name, parts] : shards) results[name] = concatenate(parts, -1);
    return results;
  };
  node.mistakes.push_back({cause::local_statistic,
                           "the norm's statistics are taken over each rank's share of the features",
                           by_shard});
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Norm& op) {
  const graph::Call& call = site.call;
  const bool centers = op.kind == graph::Norm::Kind::layer;
  const bool by_head = call.features.form != graph::Form::flat;
  Inputs inputs{{"x", site.inputs[0]}, {"weight", step.weight(call, 0)}};
  if (centers) inputs["bias"] = step.weight(call, 1);
  const auto add_offset = [has_offset = op.kind == graph::Norm::Kind::offset_rms](OpCall& in) {
    if (has_offset && in.has("weight")) in.inputs["weight"] = plus(in["weight"], ones({}));
  };
  // Kernels keep a few partial sums of the parameters' gradients, besides those of the ranks.
  const std::int64_t parts =
      step.setting.token_parts * (by_head ? step.setting.feature_parts : 1) + 4;
  Node norm = step.entry(centers ? "layer_norm" : "rms_norm", inputs,
                         {.prepare = add_offset, .parts = parts});
  norm.call.settings.eps = op.eps;
  if (!by_head && step.setting.layout.tp > 1) add_local_statistic(norm, call.features);

  const auto backward = [=, &step, &call](NodeId dy) {
    Node node = norm;
    node.inputs[upstream_name] = dy;
    const NodeIds results = centers ? step.add_results(node, {"weight.grad", "bias.grad", "x.grad"})
                                    : step.add_results(node, {"weight.grad", "x.grad"});
    grant_narrow_token_sum(step, step.nodes[results[0]], [run = norm.run](const OpCall& in) {
      OpCall plain = in;
      plain.inputs = {{"x", in["x"]}};
      return times(in[upstream_name], run(plain).at("out"));
    });
    step.set_gradient(call, 0, results[0]);
    if (centers) {
      grant_narrow_token_sum(step, step.nodes[results[1]],
                             [](const OpCall& in) { return in[upstream_name]; });
      step.set_gradient(call, 1, results[1]);
    }
    return NodeIds{results.back()};
  };
  norm.role = Role::layer;
  return {step.add(norm), backward};
}

}  // namespace goldshard::replay
