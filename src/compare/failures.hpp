#pragma once

#include <set>

#include "compare/compare.hpp"
#include "compare/dump.hpp"
#include "compare/hypotheses.hpp"
#include "judge/diagnosis/ladder.hpp"

namespace goldshard {

/// A tensor that failed, read as the value of one node.
struct NodeEvidence {
  replay::NodeId node;
  Suspect suspect;
};

/// Finds the cause of each tensor that fails, or else the failure that it follows from.
class Failures {
 public:
  /// `observe` gives the dumped values that took a node's place, for the nodes that `is_observed`.
  Failures(const GoldenFolder& golden, const Dump& dump, const replay::StepGraph& graph,
           Hypotheses::Observe observe, std::function<bool(replay::NodeId)> is_observed);

  /// Labels come in the order of their nodes. There is no reading of one that fits no placement.
  void add(const replay::Label& label, const Judgement& judgement,
           const std::vector<NodeEvidence>& readings);
  /// In execution order.
  [[nodiscard]] std::vector<FailedTensor> all() const;

 private:
  struct Known {
    FailedTensor failure;
    replay::NodeId node;
    /// Its own call, and those before it that were not dumped.
    std::set<replay::NodeId> calls = {};
    /// The nodes that make its mistake.
    std::set<replay::NodeId> spoiled = {};
    /// Whether the replay could not go on from what every rank has.
    bool misleads = true;
  };
  /// Which of the known mistakes are tried.
  enum class Search { none, found_before, own, all };

  /// Fills in the failure and the spoiled nodes.
  void diagnose(Known& known, const std::vector<NodeEvidence>& readings, Search search);
  [[nodiscard]] bool is_right_without_failures(const NodeEvidence& reading) const;

  const GoldenFolder& golden_;
  const Dump& dump_;
  const replay::StepGraph& graph_;
  Hypotheses::Observe observe_;
  std::function<bool(replay::NodeId)> is_observed_;
  /// Labels' addresses are in execution order.
  std::map<const replay::Label*, Known> known_;
  /// Those of the independent failures.
  std::multiset<std::string> claims_;
};

[[nodiscard]] DumpedRank dumped_rank(const Dump& dump, const Layout& layout, int rank);

/// "element [1, 2] is 0.5, not 0.25", of the worst one.
[[nodiscard]] std::string example_of(const Evidence& evidence);

}  // namespace goldshard
