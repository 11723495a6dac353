#pragma once

#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "compare/replay/replay.hpp"

namespace goldshard {

/// The known mistakes that could have spoiled a node: its own, and those of the nodes between it
/// and the nearest dumped tensors.
class Hypotheses {
 public:
  /// One mistake, as each of the nodes that make it would.
  using Hypothesis = std::map<replay::NodeId, Mistake>;
  using Observe = std::function<std::optional<replay::Observation>(replay::NodeId)>;

  Hypotheses(const replay::StepGraph& graph, replay::NodeId target, const Observe& observe);

  /// The target's value if no mistake is made.
  [[nodiscard]] const Tensor& right() const { return values_.at(target_); }
  /// Nearest first. Some mistakes are sought in what was `dumped` of the target.
  [[nodiscard]] std::vector<Hypothesis> all(const Tensor& dumped) const;
  /// The target's global value, as that rank would then compute it.
  [[nodiscard]] Tensor outcome(const Hypothesis& hypothesis, const DumpedRank& rank,
                               std::optional<double> epsilon) const;

 private:
  const replay::StepGraph& graph_;
  replay::NodeId target_;
  /// The nodes that have to be computed, in order.
  std::vector<replay::NodeId> computed_;
  std::map<replay::NodeId, Tensor> values_;
};

}  // namespace goldshard
