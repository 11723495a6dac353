// y = x W + b, where W is [in, out] or is stored transposed.

#include "compare/replay/operands.hpp"
#include "compare/replay/parts.hpp"
#include "core/text.hpp"

namespace goldshard::replay {
namespace {

// Activations are [B, T, N], and the products are taken over [B·T, N].
Tensor like_first_input(const Tensor& y, const Values& in) {
  return reshape(y, {in[0].size(0), in[0].size(1), -1});
}

bool is_stored_in_out(const graph::Call& call) {
  if (call.is<graph::Router>()) return false;
  const auto* column = std::get_if<graph::Column>(&call.op);
  return (column ? column->layout : std::get<graph::Row>(call.op).layout) == WeightLayout::in_out;
}

// A mistake that amounts to the right computation on other inputs.
void add_mistake(Node& node, std::string cause, std::string claim,
                 const std::function<void(Values&, const Share&)>& spoil) {
  node.mistakes.push_back({std::move(cause), std::move(claim),
                           [spoil, right = node.compute](Values in, const Share& share) {
                             spoil(in, share);
                             return right(in);
                           }});
}

// Its inputs are x, the weight and perhaps the bias.
Node forward(Step& step, const Site& site, std::int64_t parts) {
  const auto factors = [in_out = is_stored_in_out(site.call)](const Values& in) {
    return Product::Factors{as_matrix(in[0]), in_out ? in[1] : transpose(in[1]),
                            in.size() > 2 ? std::optional(in[2]) : std::nullopt};
  };
  NodeIds inputs = step.with_weights(site.inputs[0], site.call);
  inputs[0] = operand_of(step, site.call, inputs[0], LinearOperand::input, -1);
  inputs[1] = operand_of(step, site.call, inputs[1], LinearOperand::weight,
                         is_stored_in_out(site.call) ? -2 : -1);
  Node node = Product{factors, like_first_input, parts}.node(step, inputs);
  node.role = Role::layer;
  add_mistake(node, cause::permuted, "a square weight is used transposed",
              [](Values& in, const Share&) {
                if (in[1].size(0) == in[1].size(1)) in[1] = transpose(in[1]);
              });
  if (node.inputs.size() > 2) {
    add_mistake(node, cause::missing_bias, "the bias is left out",
                [](Values& in, const Share&) { in.pop_back(); });
  }
  return node;
}

void set_parameter_gradients(Step& step, const Site& site, NodeId dy) {
  const std::vector<std::string>& names = site.call.weights;
  if (names[0] == step.model.token_table().name) {
    step.tied_use = {dy, site.inputs[0]};
    return;
  }
  const std::int64_t parts = step.setting.token_parts;
  const auto factors = [in_out = is_stored_in_out(site.call)](const Values& in) {
    return Product::Factors{transpose(as_matrix(in[in_out ? 1 : 0])),
                            as_matrix(in[in_out ? 0 : 1])};
  };
  const auto set = [&](const std::string& name, const Node& node) {
    step.set_gradient(name, with_token_mistakes(step, node, site.call));
  };
  const NodeIds operands{operand_of(step, site.call, dy, LinearOperand::gradient, -2),
                         operand_of(step, site.call, site.inputs[0], LinearOperand::input, -2)};
  set(names[0], Product{factors, {}, parts}.node(step, operands));
  const auto first = [](const Values& in) { return in[0]; };
  if (names.size() > 1) set(names[1], token_sum(step, {dy}, first, parts));
}

// dx = Σ dy Wᵀ over the layers, as one product. Its inputs are each layer's dy and weight in turn.
Node input_gradient(Step& step, const std::vector<Use>& layers, std::int64_t ranks) {
  NodeIds inputs;
  for (const auto& [call, dy] : layers) {
    inputs.push_back(operand_of(step, *call, dy, LinearOperand::gradient, -1));
    inputs.push_back(operand_of(step, *call, step.weights.at(call->weights[0]),
                                LinearOperand::weight, is_stored_in_out(*call) ? -1 : -2));
  }
  const auto factors = [layers](const Values& in) {
    Values gradients;
    Values weights;
    for (std::size_t i = 0; i < in.size(); i += 2) {
      gradients.push_back(as_matrix(in[i]));
      weights.push_back(is_stored_in_out(*layers[i / 2].call) ? transpose(in[i + 1]) : in[i + 1]);
    }
    return Product::Factors{concatenate(gradients, 1), concatenate(weights, 0)};
  };
  Node node = Product{factors, like_first_input, ranks * std::ssize(layers)}.node(step, inputs);
  node.role = Role::layer;
  return node;
}

void add_row_mistakes(Node& node, const graph::Call& call, int tp) {
  const auto add_unreduced = [&](const char* bias_words, auto bias_share) {
    add_mistake(
        node, cause::missing_reduce,
        text("a row-parallel layer's partial products are not reduced over the ranks", bias_words),
        [bias_share, input = call.name + ".input"](Values& in, const Share& share) {
          in[0] = only(in[0], 2, share.held(input, 2));
          if (in.size() > 2) in[2] = times(in[2], bias_share(share.index(Axis::tensor)));
        });
  };
  add_unreduced("", [](int) { return 1.0; });
  if (call.weights.size() == 1) return;
  add_unreduced(", and have no bias yet", [](int) { return 0.0; });
  add_unreduced(", and share the bias", [tp](int) { return 1.0 / tp; });
  add_unreduced(", and the first has the bias", [](int index) { return index == 0 ? 1. : 0; });
  add_mistake(node, cause::bias_per_rank,
              text("each of the ", tp, " tensor ranks adds the bias before the reduce"),
              [tp](Values& in, const Share&) { in[2] = times(in[2], tp); });
}

// For a layer whose input gradient needs no other rank.
Replayed with_local_backward(Step& step, const Site& site, const Node& output) {
  return {step.add(output), [site, &step](NodeId dy) {
            set_parameter_gradients(step, site, dy);
            return NodeIds{step.add(input_gradient(step, {{&site.call, dy}}, 1))};
          }};
}

}  // namespace

NodeId column_input_gradient(Step& step, const std::vector<Use>& columns) {
  Node node = input_gradient(step, columns, step.setting.feature_parts);
  if (step.setting.layout.tp == 1) return step.add(node);
  add_mistake(node, cause::missing_reduce,
              "a column-parallel layer's input gradient is not reduced over the tensor ranks",
              [columns](Values& in, const Share& share) {
                for (std::size_t i = 0; i < columns.size(); ++i)
                  in[2 * i] = only(in[2 * i], 2, share.held(columns[i].call->name + ".output", 2));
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

Replayed replay(Step& step, const Site& site, const graph::Router&) {
  return with_local_backward(step, site, forward(step, site, 1));
}

}  // namespace goldshard::replay
