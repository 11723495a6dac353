#pragma once

#include <functional>
#include <optional>
#include <vector>

#include <goldshard/nn/functions.hpp>
#include <goldshard/nn/parameter.hpp>
#include <goldshard/nn/routing.hpp>
#include <goldshard/parallel/groups.hpp>

namespace goldshard {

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
  /// From parameters that are those parts already.
  [[nodiscard]] static Experts from_shards(Parameter gate_up, Parameter down,
                                           const ParallelGroups& groups,
                                           Activation activation = silu);

  /// For x [..., hidden]: the sum over each token's `experts` of their results times their
  /// `weights`, both [..., count]. Tensor ranks pass the same tokens. Collective, with or without
  /// tokens.
  [[nodiscard]] Variable operator()(const Variable& x, const Tensor& experts,
                                    const Variable& weights) const;

  [[nodiscard]] Parameters parameters() const { return {gate_up_, down_}; }

 private:
  Experts(ParallelGroups groups, Parameter gate_up, Parameter down, Activation activation);

  ParallelGroups groups_;
  Parameter gate_up_;
  Parameter down_;
  Activation activation_;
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
