#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compare/replay/step.hpp"
#include "judge/statistics/arrays.hpp"

// The nodes for each op of a model's graph. They share no kernel with the library's layers but the
// exact matrix product.
namespace goldshard::replay {

using NodeIds = std::vector<NodeId>;

/// A call of the model, and the nodes of its inputs.
struct Site {
  const graph::Call& call;
  NodeIds inputs;
};

/// What a call's forward nodes end in, and how to add its backward ones.
struct Replayed {
  NodeId output;
  /// From the output's gradient to this call's share of each input's. Sets its weights' gradients.
  std::function<NodeIds(NodeId)> backward;
};

/// A call that read some value, and the gradient of that call's output.
struct Use {
  const graph::Call* call;
  NodeId dy;
};

/// The experts' balancing loss.
struct Balancing {
  NodeId loss;
  /// By each token's probabilities: [B, T, E].
  NodeId gradient;
  /// From all routers' logits, what a rank finds that makes this mistake.
  std::function<Tensor(const Values&, const Share&)> local_loss;
  static constexpr const char* local_claim = "each rank takes the balancing loss of its own tokens";
};

/// A graph under construction.
struct Step : Graph {
  const Setting& setting;
  const graph::Graph& model;
  Rounding precision;
  NodeId input_ids = 0;
  /// By parameter. Weights are as layers use them: in the run's dtype.
  std::map<std::string, NodeId> weights = {};
  std::map<std::string, NodeId> gradients = {};
  /// Of a tied output layer: its output's gradient, and its input.
  NodeIds tied_use = {};
  NodeIds router_logits = {};
  std::optional<Balancing> balancing = {};

  /// A tensor that comes from the golden folder.
  NodeId given(const std::string& name);
  /// `first`, followed by the call's weights.
  [[nodiscard]] NodeIds with_weights(NodeId first, const graph::Call& call) const;
  void set_gradient(const std::string& parameter, Node node);
  /// The σ of `count` roundings of a node's result.
  [[nodiscard]] std::function<Tensor(const Operands&)> roundings(double count) const;
};

// products.cpp

/// arrange(scale · a b + bias)
struct Product {
  struct Factors {
    Tensor a;
    Tensor b;
    std::optional<Tensor> bias = {};
    double scale = 1;
  };
  std::function<Factors(const Values&)> factors;
  std::function<Tensor(const Tensor&, const Values&)> arrange = {};
  std::int64_t parts = 1;

  [[nodiscard]] Tensor operator()(const Values& in) const;
  [[nodiscard]] Node node(const Step& step, std::vector<NodeId> inputs) const;

 private:
  using Multiply = std::function<Tensor(const Tensor&, const Tensor&)>;
  [[nodiscard]] Tensor by(const Multiply& multiply, const Values& in) const;
  [[nodiscard]] std::vector<Mistake> narrow_mistakes(DType dtype) const;
};

/// For a parameter's gradient, whose inputs at these places are gradients of activations.
void add_means_of_means(const Step& step, Node& node, const std::vector<int>& gradients);

/// The first input is the gradient of the call's output, and the node sums it over tokens. Adds the
/// mistakes of leaving out other ranks' tokens, and of weighing them wrongly.
[[nodiscard]] Node with_token_mistakes(const Step& step, Node node, const graph::Call& call);

/// The node for the sum over tokens of `term(inputs)` [B, T, N].
[[nodiscard]] Node token_sum(const Step& step, std::vector<NodeId> inputs,
                             const std::function<Tensor(const Values&)>& term, std::int64_t parts);

/// What `sum_stddev` gains with so many more parts, for the `sums` of `terms` [n, N].
[[nodiscard]] Grant added_narrowly(const Tensor& sums, const Tensor& terms, std::int64_t parts,
                                   const Rounding& precision);

// embedding.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::TokenEmbedding& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::PositionEmbedding& op);
/// Other correct gradients of a position embedding's output than `dy`.
[[nodiscard]] std::vector<Alternative> sums_over_samples(Step& step, NodeId dy);

// linear.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Column& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Row& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Router& op);
/// Column layers that share an input reduce its gradient together.
[[nodiscard]] NodeId column_input_gradient(Step& step, const std::vector<Use>& columns);

// routing.cpp
/// Each token's experts and their weights, both [B, T, slots].
struct Routed {
  NodeId experts;
  NodeId weights;
  /// From the gradient of the weights to that of the logits.
  std::function<NodeId(NodeId)> backward;
};
[[nodiscard]] Routed route(Step& step, const Site& site, const graph::Experts& op);
/// Comes after all routers.
void add_balancing(Step& step);

// experts.cpp
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Experts& op);

// norm.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Norm& op);

// attention.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Attention& op);

// rotary.cpp

/// Of [B, T, heads · head_dim]. `sign` is -1 in backward.
[[nodiscard]] NodeId rotate(Step& step, NodeId x, const graph::Rope& rope, std::int64_t head_dim,
                            double sign);

// views.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::View& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Part& op);
/// The gradient of a fused projection, from those of its parts.
[[nodiscard]] NodeId joined_parts(Step& step, const std::vector<Use>& parts);

// pointwise.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, graph::Activation op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Add& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Scale& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Softcap& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Dropout& op);
/// `b` may stand for several terms, which are added to `a` one by one.
[[nodiscard]] NodeId sum_of(Step& step, NodeId a, NodeId b, double terms = 1);
[[nodiscard]] std::optional<NodeId> dropout_mask(Step& step, const std::string& name);
/// Applies a dropout's mask, if there is one.
[[nodiscard]] NodeId masked(Step& step, NodeId x, std::optional<NodeId> mask);

// loss.cpp

/// Adds the loss, and returns the gradient of the logits.
[[nodiscard]] NodeId cross_entropy(Step& step, NodeId logits, NodeId labels);

// update.cpp

/// Adds the gradient norm and AdamW.
void update(Step& step);

}  // namespace goldshard::replay
