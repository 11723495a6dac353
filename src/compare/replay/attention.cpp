// The entries `rotary` and `attention`. The model's tensors are [B, T, heads · D].

#include "judge/ops/attention.hpp"

#include <cmath>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

void split_heads(OpCall& in, std::int64_t width) {
  for (auto& [name, x] : in.inputs) {
    if (x.ndim() == 3) x = reshape(x, {x.size(0), x.size(1), -1, width});
  }
}

Tensor merged_heads(const Tensor& x, const OpCall&) {
  return reshape(x, {x.size(0), x.size(1), -1});
}

// Rotates x, or in backward a gradient, which is the same with the other sign.
NodeId rotated(Step& step, const Site& site, NodeId x, double sign) {
  const std::optional<graph::Rope>& rope = std::get<graph::Attention>(site.call.op).rope;
  if (!rope) return x;
  const ModelInput& batch = step.setting.batch;
  const auto prepare = [=, &batch, width = site.call.features.parts[0].width](OpCall& in) {
    in.inputs["frequencies"] = rope->frequencies(batch.last_position >= rope->long_from);
    split_heads(in, width);
    if (sign < 0) in.inputs[upstream_name] = in["x"];
  };
  Node node = step.entry("rotary", {{"x", x}}, {prepare, merged_heads});
  node.call.inputs["positions"] = batch.positions;
  if (rope->scale != 1) node.call.settings.scale = rope->scale;
  for (const Numbering& local : local_numberings(step.setting)) {
    node.add_mistake(cause::local_positions,
                     "each context rank counts its positions " + local.words, [=](OpCall& in) {
                       in.inputs["positions"] = broadcast_to(local.places, in["positions"].shape());
                     });
  }
  return step.add_results(node, {sign < 0 ? "x.grad" : "out"})[0];
}

// A mistake by which context ranks have `wrong(causal)` for the mask [T, T] of causality and the
// window.
void add_mask_mistake(Node& node, std::int64_t width, const std::string& claim,
                      const std::function<Tensor(const Tensor&)>& wrong) {
  node.add_mistake(cause::attention_mask, claim, [=](OpCall& in) {
    split_heads(in, width);
    const Tensor seen = wrong(AttentionCall(in).visible({0, in["q"].size(1)}));
    in.inputs["mask"] = in.has("mask") ? logical_and(seen, in["mask"]) : seen;
    in.settings.causality = Causality::none;
    in.settings.window.reset();
  });
}

Node attention_of(Step& step, const Site& site, const graph::Attention& op) {
  const Setting& setting = step.setting;
  const graph::Pieces heads = site.call.features.parts[0];
  const Inputs inputs{{"q", rotated(step, site, site.inputs[0], 1)},
                      {"k", rotated(step, site, site.inputs[1], 1)},
                      {"v", site.inputs[2]}};
  // A ring makes a sum over positions rank by rank.
  Node node = step.entry(
      "attention", inputs,
      {[=](OpCall& in) { split_heads(in, heads.width); }, merged_heads, setting.layout.cp});
  node.inherited_share = unsampled_share;
  node.follows = {"q", "k"};
  if (const auto padding = setting.batch.key_mask()) node.call.inputs["mask"] = *padding;
  if (setting.batch.documents) node.call.inputs["documents"] = *setting.batch.documents;
  OpSettings& settings = node.call.settings;
  settings.scale = op.scale;
  settings.window = op.window;
  settings.softcap = op.softcap;
  settings.dropout = {setting.recipe.dropout, {setting.recipe.seed, site.call.name, setting.step}};
  // In f32, the first absorbs any score, and the second rounds it to a multiple of 32.
  if (setting.keyless != Keyless::zeros)
    settings.keyless = setting.keyless == Keyless::average ? -0x1p100 : -0x1.8p28;

  if (const double ranks = setting.layout.tp; ranks > 1) {
    const double scale = op.scale * std::sqrt(ranks / static_cast<double>(heads.count));
    node.add_mistake(cause::attention_scale,
                     "the scores are scaled by the width of the rank's heads",
                     [=](OpCall& in) { in.settings.scale = scale; });
  }
  for (const Numbering& local : local_numberings(setting)) {
    add_mask_mistake(node, heads.width,
                     "the mask of each context rank counts its positions " + local.words,
                     [=](const Tensor& causal) { return take(causal, 0, local.places); });
  }
  if (setting.layout.cp == 1) return node;
  add_mask_mistake(node, heads.width, "a query sees only the keys of its own context rank",
                   [&setting](const Tensor& causal) {
                     const Tensor owners = context_owners(setting);
                     return logical_and(causal, equal(unsqueeze(owners, 1), owners));
                   });
  return node;
}

// For the gradient of the keys or of the values, which the queries of several ranks add to.
void add_unreduced(Node& node, const graph::Call& call, const Layout& layout, const char* whose) {
  node.add_mistake(cause::missing_reduce,
                   "the ranks that share a kv head do not add their gradients of it",
                   [&call](OpCall& in) {
                     const DumpedRank& rank = in.placement.rank;
                     in.inputs[upstream_name] =
                         only(in[upstream_name], 2,
                              call.traced_as.empty() ? call.features.held(rank.layout, rank.rank)
                                                     : rank.held(call.traced_as, 2));
                   });
  for (const char* words : {whose, "keys and values"}) {
    if (layout.cp == 1) break;
    node.add_mistake(cause::missing_reduce,
                     text("the gradients of the ", words,
                          " are not returned to the context ranks that own them"),
                     [](OpCall& in) {
                       const DumpedRank& rank = in.placement.rank;
                       const Tensor& dy = in[upstream_name];
                       in.inputs[upstream_name] =
                           only(dy, 1, rank.layout.queries(rank.rank, dy.size(1)));
                     });
  }
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::Attention& op) {
  // The entry draws the same mask again, a block at a time.
  if (step.setting.recipe.dropout != 0) step.given(site.call.name + ".dropout_mask");
  // Backward rotates q and k again, so that the replay need not keep them.
  const auto backward = [=, &step](NodeId dy) {
    Node node = attention_of(step, site, op);
    node.inputs[upstream_name] = dy;
    const NodeIds gradients = step.add_results(node, {"q.grad", "k.grad", "v.grad"});
    add_unreduced(step.nodes[gradients[1]], site.call, step.setting.layout, "keys");
    add_unreduced(step.nodes[gradients[2]], site.call, step.setting.layout, "values");
    return NodeIds{rotated(step, site, gradients[0], -1), rotated(step, site, gradients[1], -1),
                   gradients[2]};
  };
  return {step.add(attention_of(step, site, op)), backward};
}

}  // namespace goldshard::replay
