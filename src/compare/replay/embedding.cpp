// Lookups in a table, whose gradient is that of the entry `embedding`.

#include <algorithm>

#include "compare/replay/context.hpp"
#include "compare/replay/parts.hpp"

namespace goldshard::replay {
namespace {

Tensor look_up(const OpCall& in) {
  return cast(take(in["weight"], 0, in["ids"]), DType::f32);
}

// A table has far more rows than a batch uses, so the entry gets a table of only those.
struct UsedRows {
  std::vector<std::int64_t> ids;       // Sorted.
  std::vector<std::int64_t> of_token;  // Places in `ids`.

  explicit UsedRows(const OpCall& in) : ids(in["ids"].to_vector<std::int64_t>()), of_token(ids) {
    std::sort(ids.begin(), ids.end());
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    for (std::int64_t& id : of_token)
      id = std::lower_bound(ids.begin(), ids.end(), id) - ids.begin();
  }

  [[nodiscard]] Tensor of(const Tensor& table) const {
    return take(table, 0, Tensor::from_vector({std::ssize(ids)}, ids));
  }
  // A table of `count` rows, with zeros in the others.
  [[nodiscard]] Tensor spread(const Tensor& used, std::int64_t count) const {
    std::vector<std::int64_t> sources(count);
    for (std::int64_t place = 0; const std::int64_t id : ids) sources.at(id) = ++place;
    return take(concatenate({zeros({1, used.size(1)}), used}, 0), 0,
                Tensor::from_vector({count}, sources));
  }
};

// Each data-parallel rank and micro-batch adds its own tokens, so a 16-bit sum stalls in each.
Function in_each_part(const Function& outcome) {
  return [=](const OpCall& in) {
    const Layout& layout = in.placement.rank.layout;
    Tensor total = zeros({});
    for (int index = 0; index < layout.dp; ++index) {
      const Range own =
          layout.share(layout.peer(0, Axis::data, index), Axis::data, in["ids"].size(0));
      for (int part = 0; part < layout.micro_batches; ++part) {
        OpCall call = in;
        call.inputs[upstream_name] = only(in[upstream_name], 0, {layout.micro_batch(own, part)});
        total = plus(outcome(call).at("weight.grad"), total);
      }
    }
    return NamedTensors{{"weight.grad", total}};
  };
}

Node table_gradient(const Step& step, NodeId dy, NodeId ids, std::int64_t rows,
                    std::optional<std::int64_t> padding = {}) {
  const auto terms = [=](const OpCall& in) {
    if (!padding) return in[upstream_name];
    return select(unsqueeze(equal(in["ids"], static_cast<double>(*padding)), -1), 0,
                  in[upstream_name]);
  };
  const auto prepare = [=](OpCall& in) {
    const UsedRows used(in);
    in.inputs = {{"weight", zeros({std::ssize(used.ids), in[upstream_name].size(-1)})},
                 {"ids", Tensor::from_vector(in["ids"].shape(), used.of_token)},
                 {upstream_name, terms(in)}};
    in.wanted = {"weight.grad"};
  };
  const auto arrange = [=](const Tensor& x, const OpCall& in) {
    return x.ndim() == 2 ? UsedRows(in).spread(x, rows) : x;
  };
  Node node = step.entry("embedding", {{upstream_name, dy}, {"ids", ids}},
                         {prepare, arrange, 1 + step.setting.token_parts});
  node.output = "weight.grad";
  node.entry_mistakes = [list = node.entry_mistakes](OpCall in, const NamedTensors& dumped) {
    Mistakes all = list(std::move(in), dumped);
    for (Mistake& mistake : all) mistake.outcome = in_each_part(mistake.outcome);
    return all;
  };
  // Kernels add one token at a time, in the table's dtype.
  node.grant = [=, precision = step.precision](const OpCall& in, const Tensor& result) {
    const UsedRows used(in);
    const auto [stddev, size] = added_narrowly(
        used.of(result), terms(in), used.of_token, precision, [](std::int64_t tokens) {
          return static_cast<double>(std::min(tokens, bounds::narrow_embedding_gradient_tokens) -
                                     1);
        });
    return Grant{used.spread(stddev, rows), used.spread(size, rows)};
  };
  return node;
}

// One node, not a sum of two, so that a replay holds few tensors of the table's size.
Node with_tied_use(const Step& step, const Node& lookup) {
  const Node head = weight_gradient(step, {}, step.setting.token_parts + 1, false);
  const auto of_head = [own = head.call](const Function& inner, const OpCall& in) {
    OpCall call = own;
    call.inputs = {{upstream_name, in["logits.grad"]}, {"x", in["x"]}};
    return inner(call);
  };
  Node node = wrapped(lookup, [=](const Function& inner, const OpCall& in) {
    NamedTensors both = inner(in);
    const std::string name = "weight.grad";
    const bool is_formula = both.contains(stddev_of(name));
    const NamedTensors more = of_head(is_formula ? head.formula : head.run, in);
    both[name] = plus(both[name], more.at("out"));
    for (const auto field : {stddev_of, in_all_of}) {
      if (is_formula) both[field(name)] = hypot(both[field(name)], more.at(field("out")));
    }
    return both;
  });
  node.inputs["logits.grad"] = step.tied_use.at(upstream_name);
  node.inputs["x"] = step.tied_use.at("x");
  node.grant = [of_lookup = lookup.grant, run = lookup.run](const OpCall& in,
                                                            const Tensor& result) {
    const Grant grant = of_lookup(in, run(in).at("weight.grad"));
    return Grant{grant.error_stddev, maximum(grant.size, abs(result))};
  };

  const auto add = [&](const char* claim, const std::function<void(OpCall&)>& edit) {
    node.add_mistake(cause::missing_reduce, claim, edit);
  };
  const auto drop = [](OpCall& in, const char* name) { in.inputs[name] = zeros(in[name].shape()); };
  add("the tied weight gets only the lookup's gradient, and not the output layer's",
      [=](OpCall& in) { drop(in, "logits.grad"); });
  add("the tied weight gets only the output layer's gradient, and not the lookup's",
      [=](OpCall& in) { drop(in, upstream_name); });
  add("the first and the last stage do not add their gradients of the tied weight",
      [=](OpCall& in) {
        drop(in, in.placement.rank.index(Axis::pipeline) == 0 ? "logits.grad" : upstream_name);
      });
  return node;
}

// transformers looks the positions up once for the whole batch, so its gradient sums the samples.
Alternative summed_over_samples(Step& step, NodeId dy, int groups) {
  const auto prepare = [groups, &setting = step.setting](OpCall& in) {
    const std::int64_t batch = in["dy"].size(0);
    Tensor together = groups == 1 ? ones({batch, batch}) : zeros({batch, batch});
    for (int group = 0; groups > 1 && group < groups; ++group) {
      const auto samples =
          setting.locate("input_ids", setting.layout.peer(0, Axis::data, group)).ranges(0);
      together = plus(together, only(only(ones({batch, batch}), 0, samples), 1, samples));
    }
    in.inputs = {{"a", together}, {"b", reshape(in["dy"], {batch, -1})}};
  };
  const auto arrange = [](const Tensor& y, const OpCall& in) {
    return reshape(y, in["dy"].shape());
  };
  return {
      step.add(step.entry("matmul", {{"dy", dy}}, {prepare, arrange, step.setting.token_parts})),
      "a sum over samples"};
}

}  // namespace

Replayed replay(Step& step, const Site& site, const graph::TokenEmbedding& op) {
  const std::string& table = site.call.weights[0];
  Node node = own_node({{"weight", step.weights.at(table)}, {"ids", step.input_ids}}, look_up,
                       step.roundings(1));
  node.add_mistake(cause::missing_reduce,
                   "each rank looks up its own vocabulary, and the ranks do not add up",
                   [table](OpCall& in) { keep_own(in, "weight", 0, table); });
  return {step.add(node), [=, &step](NodeId dy) {
            const Node lookup =
                table_gradient(step, dy, step.input_ids, step.model.vocabulary(), op.padding);
            step.set_gradient(site.call, 0,
                              step.add(step.model.is_tied ? with_tied_use(step, lookup) : lookup));
            return NodeIds{};
          }};
}

Replayed replay(Step& step, const Site& site, const graph::PositionEmbedding&) {
  const ModelInput& batch = step.setting.batch;
  Node positions = own_node({}, [&batch](const OpCall&) { return batch.positions; });
  for (const Numbering& local : local_numberings(step.setting)) {
    positions.mistakes.push_back(own_mistake(
        cause::local_positions, "each context rank counts its positions " + local.words,
        [=, &batch](const OpCall&) { return broadcast_to(local.places, batch.ids.shape()); }));
  }
  const NodeId ids = step.add(positions);
  const Inputs inputs{{"weight", step.weight(site.call, 0)}, {"ids", ids}};
  return {step.add(own_node(inputs, look_up, step.roundings(1))), [=, &step](NodeId dy) {
            const std::int64_t rows = step.model.weight(site.call.weights[0]).shape[0];
            step.set_gradient(site.call, 0, step.add(table_gradient(step, dy, ids, rows)));
            return NodeIds{};
          }};
}

std::vector<Alternative> sums_over_samples(Step& step, NodeId dy) {
  return {summed_over_samples(step, dy, 1), summed_over_samples(step, dy, step.setting.layout.dp)};
}

}  // namespace goldshard::replay
