// The entries `rotary` and `attention`. The model's tensors are [B, T, heads · D].

#include "judge/ops/attention.hpp"

#include <cmath>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

// Of one head. The keys that all heads share are not split, and count as one.
std::int64_t width_of(const Step& step, const graph::Call& call, int input) {
  const graph::Features& features = step.model.input(call, input).features;
  return features.is_split ? features.parts[0].width : features.size();
}

// A query's and a key's width, and a value's.
struct Widths {
  std::int64_t key;
  std::int64_t value;
};

Tensor in_heads(const Tensor& x, std::int64_t width) {
  return reshape(x, {x.size(0), x.size(1), -1, width});
}

void split_heads(OpCall& in, const Widths& widths) {
  for (auto& [name, x] : in.inputs) {
    const bool is_value = name == "v" || name == upstream_name;
    if (x.ndim() == 3) x = in_heads(x, is_value ? widths.value : widths.key);
  }
}

Tensor merged_heads(const Tensor& x, const OpCall&) {
  return flat(x);
}

// Rotates x, or in backward a gradient, which is the same with the other sign. Its heads are as
// wide as those of the call's `input`.
NodeId rotated(Step& step, const Site& site, int input, NodeId x, double sign) {
  const std::optional<graph::Rope>& rope = std::get<graph::Attention>(site.call.op).rope;
  if (!rope) return x;
  const ModelInput& batch = step.setting.batch;
  const auto prepare = [=, &batch, width = width_of(step, site.call, input)](OpCall& in) {
    in.inputs["frequencies"] = rope->frequencies(batch.last_position >= rope->long_from);
    in.inputs["x"] = in_heads(in["x"], width);
    if (sign < 0) in.inputs[upstream_name] = in["x"];
  };
  Node node = step.entry("rotary", {{"x", x}}, {prepare, merged_heads});
  node.call.inputs["positions"] = batch.positions;
  node.call.settings.pairs = rope->pairs;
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
void add_mask_mistake(Node& node, const Widths& widths, const std::string& claim,
                      const std::function<Tensor(const Tensor&)>& wrong) {
  node.add_mistake(cause::attention_mask, claim, [=](OpCall& in) {
    split_heads(in, widths);
    const Tensor seen = wrong(AttentionCall(in).visible({0, in["q"].size(1)}));
    in.inputs["mask"] = in.has("mask") ? logical_and(seen, in["mask"]) : seen;
    in.settings.causality = Causality::none;
    in.settings.window.reset();
  });
}

// In latent attention, the entries get each query and key with the features that turn in front,
// which changes no score. This moves each head's features `by` so many places towards the back.
NodeId rolled(Step& step, NodeId x, std::int64_t width, std::int64_t by) {
  return step.add(moved(x, [=](const Tensor& all) {
    const std::vector<Tensor> parts = split(in_heads(all, width), 3, {width - by, by});
    return flat(concatenate({parts[1], parts[0]}, 3));
  }));
}

Inputs operands_of(Step& step, const Site& site) {
  const NodeIds& given = site.inputs;
  if (given.size() == 3) {
    return {{"q", rotated(step, site, 0, given[0], 1)},
            {"k", rotated(step, site, 1, given[1], 1)},
            {"v", given[2]}};
  }
  const std::int64_t turning = width_of(step, site.call, 3);
  const NodeId q = rolled(step, given[0], width_of(step, site.call, 0), turning);
  Node k = own_node({{"own", given[1]}, {"shared", rotated(step, site, 3, given[3], 1)}},
                    [=, width = width_of(step, site.call, 1)](const OpCall& in) {
                      const Tensor own = in_heads(in["own"], width);
                      const Shape each = with_size(own.shape(), 3, turning);
                      return flat(concatenate({floats(unsqueeze(in["shared"], 2), each), own}, 3));
                    });
  k.has_constants = false;
  return {{"q", rotated(step, site, 0, q, 1)}, {"k", step.add(k)}, {"v", given[2]}};
}

// From the `gradients` of those operands to the gradients of the call's inputs.
NodeIds input_gradients(Step& step, const Site& site, const NodeIds& gradients) {
  const NodeId dq = rotated(step, site, 0, gradients[0], -1);
  if (site.inputs.size() == 3) return {dq, rotated(step, site, 1, gradients[1], -1), gradients[2]};
  const std::int64_t width = width_of(step, site.call, 0);
  const std::int64_t turning = width_of(step, site.call, 3);
  const Node own = moved(gradients[1], [=](const Tensor& dk) {
    return flat(slice(in_heads(dk, width), 3, {turning, width}));
  });
  const auto heads_last = [=](OpCall& in) {
    in.inputs["x"] = transpose(slice(in_heads(in["x"], width), 3, {0, turning}));
  };
  Node shared = step.entry("sum", {{"x", gradients[1]}},
                           {.prepare = heads_last, .parts = step.setting.feature_parts});
  if (step.setting.layout.tp > 1) {
    shared.add_mistake(cause::missing_reduce,
                       "the gradient of the keys that all heads share is not reduced over the "
                       "tensor ranks",
                       [&queries = step.model.input(site.call).features](OpCall& in) {
                         const DumpedRank& rank = in.placement.rank;
                         in.inputs["x"] = only(in["x"], 2, queries.held(rank.layout, rank.rank));
                       });
  }
  return {rolled(step, dq, width, width - turning), step.add(own), gradients[2],
          rotated(step, site, 3, step.add(shared), -1)};
}

// Ranks cut its sums over tokens into so many `parts`.
Node attention_of(Step& step, const Site& site, Inputs inputs, std::int64_t parts) {
  const auto& op = std::get<graph::Attention>(site.call.op);
  const Setting& setting = step.setting;
  const graph::Pieces heads = site.call.features.parts[0];
  const Widths widths{width_of(step, site.call, 0), heads.width};
  if (!site.call.weights.empty()) inputs["sinks"] = step.weight(site.call, 0);
  Node node = step.entry("attention", std::move(inputs),
                         {[=](OpCall& in) { split_heads(in, widths); }, merged_heads, parts});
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
    add_mask_mistake(node, widths,
                     "the mask of each context rank counts its positions " + local.words,
                     [=](const Tensor& causal) { return take(causal, 0, local.places); });
  }
  if (setting.layout.cp == 1) return node;
  add_mask_mistake(node, widths, "a query sees only the keys of its own context rank",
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

Replayed replay(Step& step, const Site& site, const graph::Attention&) {
  // The entry draws the same mask again, a block at a time.
  if (step.setting.recipe.dropout != 0) step.given(site.call.name + ".dropout_mask");
  // A ring makes a sum over positions rank by rank.
  const std::int64_t parts = step.setting.layout.cp;
  // Backward rotates q and k again, so that the replay need not keep them.
  const auto backward = [=, &step](NodeId dy) {
    Inputs inputs = operands_of(step, site);
    inputs[upstream_name] = dy;
    if (!site.call.weights.empty()) {
      const Node node = attention_of(step, site, inputs, step.setting.token_parts);
      step.set_gradient(site.call, 0, step.add_results(node, {"sinks.grad"})[0]);
    }
    const NodeIds gradients =
        step.add_results(attention_of(step, site, inputs, parts), {"q.grad", "k.grad", "v.grad"});
    add_unreduced(step.nodes[gradients[1]], site.call, step.setting.layout, "keys");
    add_unreduced(step.nodes[gradients[2]], site.call, step.setting.layout, "values");
    return input_gradients(step, site, gradients);
  };
  return {step.add(attention_of(step, site, operands_of(step, site), parts)), backward};
}

}  // namespace goldshard::replay
