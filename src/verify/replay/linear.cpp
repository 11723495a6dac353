// y = x W + b, where W is [in, out] or is stored transposed.

#include "core/text.hpp"
#include "verify/replay/parts.hpp"

namespace goldshard::replay {
namespace {

// Activations are [B, T, N], and the products are taken over [B·T, N].
Tensor like_first_input(const Tensor& y, const Values& in) {
  return reshape(y, {in[0].size(0), in[0].size(1), -1});
}

class Layer {
 public:
  Layer(Step& step, std::string name)
      : step_(step),
        name_(std::move(name)),
        stored_in_out_(step.setting.config.architecture == Architecture::gpt2 &&
                       name_ != "lm_head") {}

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool has_bias() const { return step_.weights.contains(name_ + ".bias"); }
  [[nodiscard]] NodeId weight() const { return step_.weights.at(name_ + ".weight"); }
  [[nodiscard]] bool stored_in_out() const { return stored_in_out_; }

  // Its inputs are x, the weight and perhaps the bias.
  [[nodiscard]] Node forward(NodeId x, std::int64_t parts) const {
    std::vector<NodeId> inputs{step_.label(x, name_ + ".input"), weight()};
    if (has_bias()) inputs.push_back(step_.weights.at(name_ + ".bias"));
    const auto factors = [in_out = stored_in_out_](const Values& in) {
      return Product::Factors{as_matrix(in[0]), in_out ? in[1] : transpose(in[1]),
                              in.size() > 2 ? std::optional(in[2]) : std::nullopt};
    };
    Node node = Product{factors, like_first_input, parts}.node(step_, inputs);
    node.role = Role::layer;
    add_mistake(node, "permuted", "a square weight is used transposed",
                [](Values& in, const Share&) {
                  if (in[1].size(0) == in[1].size(1)) in[1] = transpose(in[1]);
                });
    if (has_bias()) {
      add_mistake(node, "missing-bias", "the bias is left out",
                  [](Values& in, const Share&) { in.pop_back(); });
    }
    return node;
  }

  void add_parameter_gradients(NodeId x, NodeId dy) const {
    step_.label(dy, name_ + ".output.grad");
    // A tied weight's gradient is the embedding's.
    if (name_ == "lm_head" && step_.setting.config.tie_embeddings) return;
    const std::int64_t parts = step_.setting.token_parts;
    const auto factors = [in_out = stored_in_out_](const Values& in) {
      return Product::Factors{transpose(as_matrix(in[in_out ? 1 : 0])),
                              as_matrix(in[in_out ? 0 : 1])};
    };
    const auto set = [&](const char* kind, const Node& node) {
      step_.set_gradient(name_ + kind, with_token_mistakes(step_, node, name_ + ".output"));
    };
    set(".weight", Product{factors, {}, parts}.node(step_, {dy, x}));
    const auto first = [](const Values& in) { return in[0]; };
    if (has_bias()) set(".bias", token_sum(step_, {dy}, first, parts));
  }

  // A mistake that amounts to the right computation on other inputs.
  static void add_mistake(Node& node, std::string cause, std::string claim,
                          const std::function<void(Values&, const Share&)>& spoil) {
    node.mistakes.push_back({std::move(cause), std::move(claim),
                             [spoil, right = node.compute](Values in, const Share& share) {
                               spoil(in, share);
                               return right(in);
                             }});
  }

 private:
  Step& step_;
  std::string name_;
  bool stored_in_out_;
};

// dx = Σ dy Wᵀ over the layers, as one product. Its inputs are each layer's dy and weight in turn.
Node input_gradient(const Step& step, const std::vector<Layer>& layers,
                    const std::vector<NodeId>& dys, std::int64_t ranks) {
  std::vector<NodeId> inputs;
  for (std::size_t i = 0; i < layers.size(); ++i)
    inputs.insert(inputs.end(), {dys[i], layers[i].weight()});
  const auto factors = [in_out = layers[0].stored_in_out()](const Values& in) {
    Values gradients;
    Values weights;
    for (std::size_t i = 0; i < in.size(); i += 2) {
      gradients.push_back(as_matrix(in[i]));
      weights.push_back(in_out ? transpose(in[i + 1]) : in[i + 1]);
    }
    return Product::Factors{concatenate(gradients, 1), concatenate(weights, 0)};
  };
  Node node = Product{factors, like_first_input, ranks * std::ssize(layers)}.node(step, inputs);
  node.role = Role::layer;
  return node;
}

Node column_input_gradient(const Step& step, const std::vector<Layer>& layers,
                           const std::vector<NodeId>& dys) {
  Node node = input_gradient(step, layers, dys, step.setting.feature_parts);
  if (step.setting.layout.tp == 1) return node;
  std::vector<std::string> outputs;
  outputs.reserve(layers.size());
  for (const Layer& layer : layers) outputs.push_back(layer.name() + ".output");
  Layer::add_mistake(
      node, "missing-reduce",
      "a column-parallel layer's input gradient is not reduced over the tensor ranks",
      [outputs](Values& in, const Share& share) {
        for (std::size_t i = 0; i < outputs.size(); ++i)
          in[2 * i] = only(in[2 * i], 2, share.held(outputs[i], 2));
      });
  return node;
}

void add_row_mistakes(Node& node, const Layer& layer, int tp) {
  const auto add_unreduced = [&](const char* bias_words, auto bias_share) {
    Layer::add_mistake(
        node, "missing-reduce",
        text("a row-parallel layer's partial products are not reduced over the ranks", bias_words),
        [bias_share, input = layer.name() + ".input"](Values& in, const Share& share) {
          in[0] = only(in[0], 2, share.held(input, 2));
          if (in.size() > 2) in[2] = times(in[2], bias_share(share.index(Axis::tensor)));
        });
  };
  add_unreduced("", [](int) { return 1.0; });
  if (!layer.has_bias()) return;
  add_unreduced(", and have no bias yet", [](int) { return 0.0; });
  add_unreduced(", and share the bias", [tp](int) { return 1.0 / tp; });
  add_unreduced(", and the first has the bias", [](int index) { return index == 0 ? 1. : 0; });
  Layer::add_mistake(node, "bias-per-rank",
                     text("each of the ", tp, " tensor ranks adds the bias before the reduce"),
                     [tp](Values& in, const Share&) { in[2] = times(in[2], tp); });
}

}  // namespace

Columns columns(Step& step, const std::vector<std::string>& names, NodeId x) {
  std::vector<Layer> layers;
  std::vector<NodeId> outputs;
  for (const std::string& name : names) {
    const NodeId y = step.add(layers.emplace_back(step, name).forward(x, 1));
    outputs.push_back(step.label(y, name + ".output"));
  }
  return {outputs, [=, &step](const std::vector<NodeId>& dys) {
            std::vector<std::vector<Alternative>> own(layers.size());
            for (auto i = std::ssize(layers) - 1; i >= 0; --i) {
              layers[i].add_parameter_gradients(x, dys[i]);
              if (layers.size() == 1) continue;
              own[i].push_back({step.add(column_input_gradient(step, {layers[i]}, {dys[i]})),
                                "the gradient through their own module alone"});
            }
            const NodeId dx = step.add(column_input_gradient(step, layers, dys));
            for (auto i = std::ssize(layers) - 1; i >= 0; --i)
              step.label(dx, names[i] + ".input.grad", own[i]);
            return dx;
          }};
}

Part row(Step& step, const std::string& name, NodeId x) {
  const Layer layer(step, name);
  Node node = layer.forward(x, step.setting.feature_parts);
  if (step.setting.layout.tp > 1) add_row_mistakes(node, layer, step.setting.layout.tp);
  return {step.label(step.add(node), name + ".output"), [=, &step](NodeId dy) {
            layer.add_parameter_gradients(x, dy);
            return step.label(step.add(input_gradient(step, {layer}, {dy}, 1)),
                              name + ".input.grad");
          }};
}

}  // namespace goldshard::replay
