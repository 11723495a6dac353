#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "verify/replay/arrays.hpp"
#include "verify/replay/step.hpp"

// The parts of a step's graph. Each adds its forward nodes, and returns a function that adds its
// backward ones. They share no kernel with the models but the exact matrix product.
namespace goldshard::replay {

/// A graph under construction.
struct Step : Graph {
  const Setting& setting;
  Rounding precision;
  NodeId input_ids = 0;
  /// By parameter. Weights are as layers use them: in the run's dtype.
  std::map<std::string, NodeId> weights = {};
  std::map<std::string, NodeId> gradients = {};

  /// A tensor that comes from the golden folder.
  NodeId given(const std::string& name);
  void set_gradient(const std::string& parameter, Node node);
  /// The spread of `count` roundings of a node's result.
  [[nodiscard]] std::function<Tensor(const Operands&)> roundings(double count) const;
};

struct Part {
  NodeId output;
  /// From the gradient of the output to this part's share of the input's.
  std::function<NodeId(NodeId)> backward;
};

/// A part with several inputs.
struct Junction {
  NodeId output;
  std::function<std::vector<NodeId>(NodeId)> backward;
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
};

/// The first input is a gradient [B, T, ...] of `activation`, and the node sums it over tokens.
/// Adds the mistakes of leaving out other ranks' tokens.
[[nodiscard]] Node with_token_mistakes(const Step& step, Node node, const std::string& activation);

/// The node for the sum over tokens of `term(inputs)` [B, T, N].
[[nodiscard]] Node token_sum(const Step& step, std::vector<NodeId> inputs,
                             const std::function<Tensor(const Values&)>& term, std::int64_t parts);

// linear.cpp

/// Column-parallel layers that share an input.
struct Columns {
  std::vector<NodeId> outputs;
  std::function<NodeId(const std::vector<NodeId>&)> backward;
};
[[nodiscard]] Columns columns(Step& step, const std::vector<std::string>& names, NodeId x);
[[nodiscard]] Part row(Step& step, const std::string& name, NodeId x);

// embedding.cpp

/// An output layer's input and its output's gradient.
struct TiedUse {
  NodeId input;
  NodeId gradient;
};
struct Lookup {
  NodeId output;
  std::function<void(NodeId, const std::optional<TiedUse>&)> backward;
};
[[nodiscard]] Lookup token_embedding(Step& step, const std::string& name);
[[nodiscard]] Lookup position_embedding(Step& step, const std::string& name);

// norm.cpp

/// Backward leaves the input's gradient unnamed, since the residual branch adds to it.
[[nodiscard]] Part normalization(Step& step, const std::string& name, NodeId x);

// pointwise.cpp

[[nodiscard]] NodeId sum_of(Step& step, NodeId a, NodeId b);
[[nodiscard]] Part dropout(Step& step, const std::string& name, NodeId x);
/// Applies a dropout's mask, if there is one.
[[nodiscard]] NodeId masked(Step& step, NodeId x, std::optional<NodeId> mask);
[[nodiscard]] std::optional<NodeId> dropout_mask(Step& step, const std::string& name);
/// act(x), or act(gate) · up.
[[nodiscard]] Junction activation(Step& step, const std::vector<NodeId>& inputs);

// attention.cpp

struct AttentionSite {
  std::int64_t layer;
  std::string dropout;
  /// The tensor whose features tell which query heads a rank has.
  std::string queries;
};
/// From q, k and v, or from one fused tensor.
[[nodiscard]] Junction attention(Step& step, const AttentionSite& site,
                                 const std::vector<NodeId>& inputs);

// loss.cpp

/// Adds the loss, and returns the gradient of the logits.
[[nodiscard]] NodeId cross_entropy(Step& step, NodeId logits, NodeId labels);

// update.cpp

/// Adds the gradient norm and AdamW.
void update(Step& step, const std::vector<std::string>& parameters);

}  // namespace goldshard::replay
