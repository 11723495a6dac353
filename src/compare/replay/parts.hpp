#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "compare/replay/entry.hpp"
#include "core/indexing.hpp"

// The nodes for each op of a model's graph. What an entry of the op table does not know is here:
// how ranks split its sums, and the mistakes of sharding.
namespace goldshard::replay {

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
  Compute local_loss;
  static constexpr const char* local_claim = "each rank takes the balancing loss of its own tokens";
};

/// A graph under construction.
struct Step : StepGraph {
  const Setting& setting;
  const graph::Graph& model;
  Rounding precision;
  NodeId input_ids = 0;
  /// By parameter. Weights are as layers use them: in the run's dtype.
  std::map<std::string, NodeId> weights = {};
  std::map<std::string, NodeId> gradients = {};
  /// Of a tied output layer: its output's gradient, and its input x.
  Inputs tied_use = {};
  Inputs router_logits = {};
  std::optional<Balancing> balancing = {};

  /// A tensor that comes from the golden folder.
  NodeId given(const std::string& name);
  [[nodiscard]] NodeId weight(const graph::Call& call, int index) const {
    return weights.at(call.weights[index]);
  }
  [[nodiscard]] Node entry(const std::string& op, Inputs inputs, const Fitting& fitting = {}) const;
  /// Names the gradient of one of a call's weights, and adds the mistakes of a sum over tokens.
  void set_gradient(const graph::Call& call, int index, NodeId node);
  /// The σ of `count` roundings of a node's result.
  [[nodiscard]] Stddev roundings(double count) const;
};

/// For a mistake: zeroes an input along `axis`, outside the part of the tensor `held` that the rank
/// has.
inline void keep_own(OpCall& in, const std::string& input, int axis, const std::string& held) {
  in.inputs[input] = only(in[input], axis, in.placement.rank.held(held, axis));
}

/// [B, T, pieces, width] as [B, T, features]. Other tensors stay as they are.
[[nodiscard]] inline Tensor flat(const Tensor& x) {
  return x.ndim() == 4 ? reshape(x, {x.size(0), x.size(1), -1}) : x;
}

// token_sums.cpp

/// For a node that sums the gradient of the call's output over tokens: the mistakes of leaving out
/// other ranks' tokens, and of weighing them wrongly.
void add_token_mistakes(const Step& step, Node& node, const graph::Call& call);

/// For `sums` [..., N], to whose `rows` the tokens' `terms` [..., N] are added one by one. A row of
/// so many tokens is granted so many `roundings`.
[[nodiscard]] Grant added_narrowly(const Tensor& sums, const Tensor& terms,
                                   const std::vector<std::int64_t>& rows, const Rounding& precision,
                                   double (*roundings)(std::int64_t tokens));
/// For a node that is the sum of `terms` [B, T, N] over all tokens. If it has the input "experts",
/// they are [B, T, slots, N], and each expert has a sum of its own.
void grant_narrow_token_sum(const Step& step, Node& node, const Compute& terms);

// embedding.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::TokenEmbedding& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::PositionEmbedding& op);
/// Other correct gradients of a position embedding's output than `dy`.
[[nodiscard]] std::vector<Alternative> sums_over_samples(Step& step, NodeId dy);

// linear.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Column& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Row& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Replicated& op);
/// Its inputs are x and the upstream gradient.
[[nodiscard]] Node weight_gradient(const Step& step, const Inputs& inputs, std::int64_t parts,
                                   bool is_in_out);
[[nodiscard]] Node bias_gradient(const Step& step, NodeId dy);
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

// clamped_gate.cpp
/// The entry for `clamped_swiglu`, of "gate" and "up".
[[nodiscard]] Op clamped_gate_op(const GateClamp& clamp);

// norm.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Norm& op);

// attention.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Attention& op);

// views.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::View& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Part& op);
/// The gradient of a fused projection, from those of its parts.
[[nodiscard]] NodeId joined_parts(Step& step, const std::vector<Use>& parts);

// pointwise.cpp

[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Activation& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const GateClamp& clamp);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Add& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Scale& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Softcap& op);
[[nodiscard]] Replayed replay(Step& step, const Site& site, const graph::Dropout& op);
/// `b` may stand for several terms, which are added to `a` one by one.
[[nodiscard]] NodeId sum_of(Step& step, NodeId a, NodeId b, double terms = 1);

// loss.cpp

/// Adds the loss, and returns the gradient of the logits.
[[nodiscard]] NodeId cross_entropy(Step& step, NodeId logits, NodeId labels);

// update.cpp

/// Adds the gradient norm and AdamW.
void update(Step& step);

}  // namespace goldshard::replay
