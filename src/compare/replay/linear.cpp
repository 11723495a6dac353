// y = x W + b, where W is [in, out] or is stored transposed. Each of its products is the entry
// `matmul`, and the bias's gradient is the entry `sum`.

#include "compare/replay/operands.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

bool is_stored_in_out(const graph::Call& call) {
  if (call.is<graph::Replicated>()) return false;
  const auto* column = std::get_if<graph::Column>(&call.op);
  return (column ? column->layout : std::get<graph::Row>(call.op).layout) == WeightLayout::in_out;
}

Node forward(Step& step, const Site& site, std::int64_t parts) {
  const graph::Call& call = site.call;
  const bool is_in_out = is_stored_in_out(call);
  Inputs inputs{{"a", operand_of(step, call, site.inputs[0], LinearOperand::input, -1)},
                {"b", operand_of(step, call, step.weight(call, 0), LinearOperand::weight,
                                 is_in_out ? -2 : -1)}};
  if (call.weights.size() > 1) inputs["bias"] = step.weight(call, 1);
  const auto prepare = [=](OpCall& in) {
    in.inputs["b"] = is_in_out ? in["b"] : transpose(in["b"]);
  };
  Node node = step.entry("matmul", inputs, {.prepare = prepare, .parts = parts});
  node.role = Role::layer;
  return node;
}

void set_parameter_gradients(Step& step, const Site& site, NodeId dy) {
  const graph::Call& call = site.call;
  const std::int64_t parts = step.setting.token_parts;
  if (call.weights[0] == step.model.token_table().name) {
    step.tied_use = {{upstream_name, dy}, {"x", site.inputs[0]}};
    return;
  }
  const Inputs operands{{upstream_name, operand_of(step, call, dy, LinearOperand::gradient, -2)},
                        {"x", operand_of(step, call, site.inputs[0], LinearOperand::input, -2)}};
  step.set_gradient(call, 0,
                    step.add(weight_gradient(step, operands, parts, is_stored_in_out(call))));
  if (call.weights.size() > 1) step.set_gradient(call, 1, step.add(bias_gradient(step, dy)));
}

// dx = Σ dy Wᵀ over the layers, as one product. Each one's dy has the name of its output.
Node input_gradient(Step& step, const std::vector<Use>& layers, std::int64_t ranks) {
  Inputs inputs;
  for (const auto& [call, dy] : layers) {
    inputs[call->name + ".output"] = operand_of(step, *call, dy, LinearOperand::gradient, -1);
    inputs[call->weights[0]] = operand_of(step, *call, step.weight(*call, 0), LinearOperand::weight,
                                          is_stored_in_out(*call) ? -1 : -2);
  }
  const auto prepare = [layers](OpCall& in) {
    std::vector<Tensor> gradients;
    std::vector<Tensor> weights;
    for (const auto& [call, dy] : layers) {
      const Tensor& weight = in[call->weights[0]];
      gradients.push_back(in[call->name + ".output"]);
      weights.push_back(is_stored_in_out(*call) ? transpose(weight) : weight);
    }
    in.inputs = {{"a", concatenate(gradients, -1)}, {"b", concatenate(weights, 0)}};
  };
  Node node =
      step.entry("matmul", inputs, {.prepare = prepare, .parts = ranks * std::ssize(layers)});
  node.role = Role::layer;
  return node;
}

void add_row_mistakes(Node& node, const graph::Call& call, int tp) {
  const auto add_unreduced = [&](const char* bias_words, auto bias_share) {
    node.add_mistake(
        cause::missing_reduce,
        text("a row-parallel layer's partial products are not reduced over the ranks", bias_words),
        [bias_share, input = call.name + ".input"](OpCall& in) {
          keep_own(in, "a", 2, input);
          if (in.has("bias"))
            in.inputs["bias"] =
                times(in["bias"], bias_share(in.placement.rank.index(Axis::tensor)));
        });
  };
  add_unreduced("", [](int) { return 1.0; });
  if (call.weights.size() == 1) return;
  add_unreduced(", and have no bias yet", [](int) { return 0.0; });
  add_unreduced(", and share the bias", [tp](int) { return 1.0 / tp; });
  add_unreduced(", and the first has the bias", [](int index) { return index == 0 ? 1. : 0; });
  node.add_mistake(cause::bias_per_rank,
                   text("each of the ", tp, " tensor ranks adds the bias before the reduce"),
                   [tp](OpCall& in) { in.inputs["bias"] = times(in["bias"], tp); });
}

// For a layer whose input gradient needs no other rank.
Replayed with_local_backward(Step& step, const Site& site, const Node& output) {
  return {step.add(output), [site, &step](NodeId dy) {
            set_parameter_gradients(step, site, dy);
            return NodeIds{step.add(input_gradient(step, {{&site.call, dy}}, 1))};
          }};
}

}  // namespace

Node weight_gradient(const Step& step, const Inputs& inputs, std::int64_t parts, bool is_in_out) {
  const auto prepare = [=](OpCall& in) {
    const Tensor dy = as_matrix(in[upstream_name]);
    const Tensor x = as_matrix(in["x"]);
    in.inputs = {{"a", transpose(is_in_out ? x : dy)}, {"b", is_in_out ? dy : x}};
  };
  return step.entry("matmul", inputs, {.prepare = prepare, .parts = parts});
}

Node bias_gradient(const Step& step, NodeId dy) {
  const auto prepare = [](OpCall& in) {
    in.inputs = {{"x", transpose(as_matrix(in[upstream_name]))}};
  };
  Node node = step.entry("sum", {{upstream_name, dy}},
                         {.prepare = prepare, .parts = step.setting.token_parts});
  grant_narrow_token_sum(step, node, [](const OpCall& in) { return in[upstream_name]; });
  return node;
}

NodeId column_input_gradient(Step& step, const std::vector<Use>& columns) {
  Node node = input_gradient(step, columns, step.setting.feature_parts);
  if (step.setting.layout.tp == 1) return step.add(node);
  node.add_mistake(cause::missing_reduce,
                   "a column-parallel layer's input gradient is not reduced over the tensor ranks",
                   [columns](OpCall& in) {
                     for (const Use& column : columns) {
                       const std::string output = column.call->name + ".output";
                       keep_own(in, output, 2, output);
                     }
                   });
  return step.add(node);
}

Replayed replay(Step& step, const Site& site, const graph::Column&) {
  return {step.add(forward(step, site, 1)), [site, &step](NodeId dy) {
            set_parameter_gradients(step, site, dy);
            return NodeIds{column_input_gradient(step, {{&site.call, dy}})};
          }};
}

Replayed replay(Step& step, const Site& site, const graph::Row&) {
  Node node = forward(step, site, step.setting.feature_parts);
  if (step.setting.layout.tp > 1) add_row_mistakes(node, site.call, step.setting.layout.tp);
  return with_local_backward(step, site, node);
}

Replayed replay(Step& step, const Site& site, const graph::Replicated&) {
  return with_local_backward(step, site, forward(step, site, 1));
}

}  // namespace goldshard::replay
