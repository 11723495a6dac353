// The loss is a mean of the entry `cross_entropy` over tokens. So its gradient is the entry's, with
// each token's weight in that mean as the upstream gradient. The mistakes here change those
// weights.

#include <goldshard/tensor/reductions.hpp>

#include "compare/replay/means.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

Tensor targets_of(const OpCall& in) {
  return shifted_labels({in["labels"], in["labels"]});
}

// [B, T], in f64: each of `groups` of samples takes its own mean, and they count alike.
Tensor means_of(const OpCall& in, const std::vector<Range>& groups) {
  const Tensor counts = cast(greater_equal(targets_of(in), 0), DType::f64);
  Tensor weights = zeros({}, DType::f64);
  for (const Range samples : groups) {
    const Tensor own = cast(only(counts, 0, {samples}), DType::f64);
    weights = weights + own / maximum(sum(own), 1);
  }
  return weights / static_cast<double>(groups.size());
}

// A mistake gives other weights under this name.
Tensor weights_of(const OpCall& in) {
  return in.has("weights") ? in["weights"] : means_of(in, {{0, in["labels"].size(0)}});
}

Range samples_of(const DumpedRank& rank) {
  return rank.held("input_ids", 0).front();
}

Node entry_for(const Step& step, const Inputs& inputs, bool is_backward) {
  const auto prepare = [=, &setting = step.setting](OpCall& in) {
    const Tensor weights = cast(weights_of(in), DType::f32);
    in.inputs = {{"logits", in["logits"]}, {"labels", targets_of(in)}};
    if (is_backward) in.inputs[upstream_name] = weights;
    for (int index = 0; index < setting.layout.tp; ++index) {
      const int rank = setting.layout.peer(in.placement.rank.rank, Axis::tensor, index);
      in.placement.shards.push_back(setting.locate("logits", rank).ranges(2).front());
    }
  };
  return step.entry("cross_entropy", inputs, {prepare});
}

// The sum of the tokens' losses times `weights`, which are [B, T], or [ranks, B, T] for a sum on
// each rank. The run may store each loss in its dtype, and adds them in f32.
Node weighted_loss(const Step& step, const Inputs& inputs, const Compute& weights) {
  Node node = entry_for(step, inputs, false);
  node.call.dtype = DType::f32;
  return wrapped(node, [=, p = step.precision](const Function& inner, const OpCall& in) {
    const NamedTensors each = inner(in);
    const Tensor by = cast(weights(in), DType::f64);
    const auto total = [&](const Tensor& x, bool in_quadrature = false) {
      const Tensor terms = select(equal(by, 0), 0, by * cast(x, DType::f64));
      const Tensor all = sum(sum(in_quadrature ? terms * terms : terms, -1), -1);
      return cast(in_quadrature ? sqrt(all) : all, DType::f32);
    };
    NamedTensors results{{"out", total(each.at("out"))}};
    if (!each.contains(stddev_of("out"))) return results;
    const auto stddev = [&, tokens = static_cast<double>(in["labels"].numel())](
                            double loss, double losses, double own, double in_all) {
      return arrays::in_quadrature(own, in_all, p.error_stddev(losses),
                                   bounds::operation.error_stddev(loss, 2 + tokens / 32));
    };
    results[stddev_of("out")] =
        pointwise(stddev, results["out"], total(each.at("out"), true),
                  total(each.at(stddev_of("out")), true), total(each.at(in_all_of("out"))));
    return results;
  });
}

void add_weight_mistakes(const Setting& setting, Node& node) {
  const auto add = [&](const char* cause, const std::string& claim, const Compute& weights) {
    node.add_mistake(cause, claim, [=](OpCall& in) { in.inputs["weights"] = weights(in); });
  };
  for (const Means& means : likely_means(setting)) {
    add(cause::mean_of_means, means.averaged(),
        [=](const OpCall& in) { return means_of(in, means.parts); });
    if (setting.layout.dp == 1 || means.micro_batches == 1 || node.output != "out") continue;
    add(cause::mean_of_means, text("on each rank, ", means.averaged()), [=](const OpCall& in) {
      const auto own = means.parts.begin() +
                       std::ptrdiff_t{in.placement.rank.index(Axis::data)} * means.micro_batches;
      return means_of(in, {own, own + means.micro_batches});
    });
  }
  if (setting.layout.dp == 1) return;
  add(cause::missing_reduce, "each data-parallel rank keeps its own share of the loss",
      [](const OpCall& in) { return only(weights_of(in), 0, {samples_of(in.placement.rank)}); });
}

// Adds any balancing loss to a node of the cross-entropy, and to each of its mistakes.
NodeId add_loss(Step& step, const Node& plain) {
  if (!step.balancing) return step.add(plain);
  Node loss = wrapped(plain, [](const Function& inner, const OpCall& in) {
    NamedTensors results = inner(in);
    results["out"] = plus(results["out"], in["balancing"]);
    return results;
  });
  loss.inputs.insert(step.router_logits.begin(), step.router_logits.end());
  loss.inputs["balancing"] = step.balancing->loss;
  loss.mistakes.push_back({cause::routing, "the balancing loss is left out", plain.run});
  loss.add_mistake(cause::local_statistic, Balancing::local_claim,
                   [local = step.balancing->local_loss](OpCall& in) {
                     in.inputs["weights"] = means_of(in, {samples_of(in.placement.rank)});
                     in.inputs["balancing"] = local(in);
                   });
  return step.add(loss);
}

// The loss as each data-parallel rank has it, if its gradients are to be averaged.
Alternative by_data_rank(Step& step, const Inputs& inputs, bool is_own_mean) {
  const auto weights = [=, &layout = step.setting.layout](const OpCall& in) {
    std::vector<Tensor> ranks;
    for (int index = 0; index < layout.dp; ++index) {
      const Range own =
          layout.share(layout.peer(0, Axis::data, index), Axis::data, in["labels"].size(0));
      ranks.push_back(is_own_mean ? means_of(in, {own})
                                  : only(weights_of(in), 0, {own}) * layout.dp);
    }
    return stack(ranks, 0);
  };
  Node node = weighted_loss(step, inputs, weights);
  node.narrow_roundings = 3;
  return {add_loss(step, node),
          is_own_mean ? "each rank's own mean" : "each rank's share times the number of ranks",
          true};
}

}  // namespace

NodeId cross_entropy(Step& step, NodeId logits, NodeId labels) {
  const Inputs inputs{{"logits", logits}, {"labels", labels}};
  Node loss = weighted_loss(step, inputs, weights_of);
  loss.narrow_roundings = 3;
  add_weight_mistakes(step.setting, loss);
  std::vector<Alternative> alternatives;
  if (step.setting.layout.dp > 1)
    alternatives = {by_data_rank(step, inputs, true), by_data_rank(step, inputs, false)};
  step.label(add_loss(step, loss), "loss", alternatives);

  Node gradient = entry_for(step, inputs, true);
  gradient.inherited_share = unsampled_share;
  const NodeId id = step.add_results(gradient, {"logits.grad"})[0];
  add_weight_mistakes(step.setting, step.nodes[id]);
  return id;
}

}  // namespace goldshard::replay
