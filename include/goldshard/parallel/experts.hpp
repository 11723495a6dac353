#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/layers.hpp>
#include <goldshard/nn/parameter.hpp>
#include <goldshard/nn/routing.hpp>
#include <goldshard/parallel/groups.hpp>

namespace goldshard {

/// For experts that are not Mixtral's, such as gpt-oss's.
struct ExpertOptions {
  /// Makes what `down` reads. By default silu(gate) · up.
  std::function<Variable(const Variable& gate, const Variable& up)> gate = {};
  /// With `in_out`, the weights are [E, hidden, 2 · width] and [E, width, hidden].
  WeightLayout layout = WeightLayout::out_in;
  /// Whether the features of gate and up take turns.
  bool interleaved = false;
  /// [E, 2 · width] and [E, hidden]. Every tensor rank has all of an expert's second one.
  std::optional<Parameter> gate_up_bias = {};
  std::optional<Parameter> down_bias = {};
};

/// A mixture of gated MLPs (Shazeer et al. 2017). Each rank of `groups.expert` holds a balanced run
/// of the experts, and each of `groups.tensor` a balanced part of every one's width. Tokens travel
/// to their experts and back in two all-to-alls, and none is dropped.
class Experts {
 public:
  using Activation = std::function<Variable(const Variable&)>;

  /// Keeps this rank's part of `gate_up` [E, 2 · width, hidden], gate rows first, and of `down`
  /// [E, hidden, width]. With the default groups it is the dense layer, on a copy of the weights.
  Experts(const Parameter& gate_up, const Parameter& down, const ParallelGroups& groups = {},
          Activation activation = silu);
  Experts(const Parameter& gate_up, const Parameter& down, const ParallelGroups& groups,
          const ExpertOptions& options);
  /// From parameters that are those parts already.
  [[nodiscard]] static Experts from_shards(Parameter gate_up, Parameter down,
                                           const ParallelGroups& groups,
                                           Activation activation = silu);
  [[nodiscard]] static Experts from_shards(Parameter gate_up, Parameter down,
                                           const ParallelGroups& groups, ExpertOptions options);

  /// For x [..., hidden]: the sum over each token's `experts` of their results times their
  /// `weights`, both [..., count]. Tensor ranks pass the same tokens. Collective, with or without
  /// tokens.
  [[nodiscard]] Variable operator()(const Variable& x, const Tensor& experts,
                                    const Variable& weights) const;

  [[nodiscard]] Parameters parameters() const;

 private:
  Experts(ParallelGroups groups, Parameter gate_up, Parameter down, ExpertOptions options);

  ParallelGroups groups_;
  Parameter gate_up_;
  Parameter down_;
  ExpertOptions options_;
};

/// E · Σ (n / R) · (P / R) over the experts, as in the Switch Transformer. Of R tokens, n chose an
/// expert, and P is the sum of their probabilities for it.
///
/// It is no mean over tokens: its gradient needs the counts of the whole batch. So add the routings
/// of one forward pass, and give the gradient to `route` in a second.
class BalancingLoss {
 public:
  explicit BalancingLoss(std::int64_t experts);

  /// `counted` has a boolean for each token. By default all count.
  void add(const Routing& routing, const std::optional<Tensor>& counted = {});

  struct Total {
    /// An f32 scalar.
    Tensor loss;
    /// By each counted token's probabilities, times the `factor`: f32 [E].
    Tensor gradient;
  };
  /// With what the other ranks of these crossing groups have added. Collective.
  [[nodiscard]] Total total(const std::vector<Group>& groups = {}, double factor = 1) const;

 private:
  Tensor counts_;  // For each expert, and then of all tokens.
  Sum probabilities_;
};

}  // namespace goldshard
