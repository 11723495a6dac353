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
  /// One mistake, made at one or more nodes.
  struct Hypothesis {
    std::string cause;
    std::string claim;
    std::map<replay::NodeId, const replay::Mistake*> sites;
  };
  using Observe = std::function<std::optional<replay::Observation>(replay::NodeId)>;

  Hypotheses(const replay::Graph& graph, replay::NodeId target, const Observe& observe);

  /// Nearest first.
  [[nodiscard]] const std::vector<Hypothesis>& all() const { return all_; }
  /// The target's global value, as the rank with this share would then compute it.
  [[nodiscard]] Tensor outcome(const Hypothesis& hypothesis, const replay::Share& share) const;

 private:
  using Compute = std::function<Tensor(replay::NodeId, const replay::Values&)>;

  /// Computes `nodes`, which end in the target, and holds each only while another needs it.
  [[nodiscard]] Tensor evaluate(const std::vector<replay::NodeId>& nodes,
                                const Compute& compute) const;
  void list_mistakes();

  const replay::Graph& graph_;
  replay::NodeId target_;
  /// The nodes that have to be computed, in order.
  std::vector<replay::NodeId> computed_;
  std::map<replay::NodeId, Tensor> values_;
  std::vector<Hypothesis> all_;
};

}  // namespace goldshard
