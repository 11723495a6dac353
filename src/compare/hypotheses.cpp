#include "compare/hypotheses.hpp"

#include <algorithm>
#include <set>
#include <utility>

namespace goldshard {
namespace {

using replay::Node;
using replay::NodeId;

// The results of the last call, which the next nodes may be of too.
class LastCall {
 public:
  std::optional<Tensor> result(NodeId call, const std::string& name,
                               const std::function<NamedTensors()>& run) {
    if (std::exchange(call_, call) != call) results_ = run();
    return results_.contains(name) ? std::optional(results_.at(name)) : std::nullopt;
  }

 private:
  NodeId call_ = -1;
  NamedTensors results_;
};

}  // namespace

Hypotheses::Hypotheses(const replay::StepGraph& graph, NodeId target, const Observe& observe)
    : graph_(graph), target_(target) {
  std::map<NodeId, replay::Observation> partly_dumped;
  for (std::set<NodeId> wanted{target}; !wanted.empty();) {
    const NodeId id = wanted.extract(std::prev(wanted.end())).value();
    const std::optional<replay::Observation> observed = id == target ? std::nullopt : observe(id);
    if (observed && !observed->covered) {
      values_[id] = observed->value;
      continue;
    }
    if (observed) partly_dumped[id] = *observed;
    computed_.push_back(id);
    for (const auto& [name, input] : graph.nodes[id].inputs) wanted.insert(input);
  }
  std::reverse(computed_.begin(), computed_.end());
  LastCall last;
  for (const NodeId id : computed_) {
    const Node& node = graph.nodes[id];
    const auto run = [&] {
      return node.run(node.call_with([&](NodeId x) { return values_.at(x); }));
    };
    const Tensor value = last.result(graph.call_of(id), node.output, run).value();
    values_[id] = partly_dumped.contains(id) ? overlay(partly_dumped[id], value) : value;
  }
}

// A mistake is tried at its nearest call alone, and at all its calls, as a bug in shared code is.
std::vector<Hypotheses::Hypothesis> Hypotheses::all(const Tensor& dumped) const {
  struct Sites {
    std::size_t nearest;  // In `found`.
    NodeId call;
    Hypothesis everywhere = {};
  };
  std::vector<Hypothesis> found;
  std::map<std::string, Sites> by_claim;
  for (const NodeId id : std::vector(computed_.rbegin(), computed_.rend())) {
    const Node& node = graph_.nodes[id];
    // Of many mistakes far upstream, one would fit a single number by chance.
    if (id != target_ && right().ndim() == 0) break;
    const OpCall call = node.call_with([&](NodeId input) { return values_.at(input); });
    const NamedTensors results =
        id == target_ ? NamedTensors{{node.output, dumped}} : NamedTensors();
    for (const Mistake& mistake : node.all_mistakes(call, results)) {
      if (id != target_ && (mistake.is_local || is_lost_digits(mistake.cause))) continue;
      const auto [entry, is_new] =
          by_claim.try_emplace(mistake.claim, Sites{found.size(), graph_.call_of(id)});
      Sites& sites = entry->second;
      if (is_new) found.emplace_back();
      if (sites.call == graph_.call_of(id)) found[sites.nearest][id] = mistake;
      sites.everywhere[id] = mistake;
    }
  }
  for (const auto& [claim, sites] : by_claim) {
    if (sites.everywhere.size() > found[sites.nearest].size()) found.push_back(sites.everywhere);
  }
  return found;
}

Tensor Hypotheses::outcome(const Hypothesis& hypothesis, const DumpedRank& rank,
                           std::optional<double> epsilon) const {
  std::map<NodeId, Tensor> changed;
  const auto value_of = [&](NodeId id) {
    return (changed.contains(id) ? changed : values_).at(id);
  };
  LastCall wrong;
  LastCall right;
  for (const NodeId id : computed_) {
    const Node& node = graph_.nodes[id];
    const auto call = [&] {
      OpCall whole = node.call_with(value_of);
      whole.placement.rank = rank;
      return whole;
    };
    std::optional<Tensor> value;
    if (hypothesis.contains(id)) {
      value = wrong.result(graph_.call_of(id), node.output, [&] {
        OpCall mistaken = call();
        if (epsilon) mistaken.settings.eps = epsilon;
        return hypothesis.at(id).outcome(mistaken);
      });
    }
    const auto is_changed = [&](const auto& input) { return changed.contains(input.second); };
    if (!value && std::any_of(node.inputs.begin(), node.inputs.end(), is_changed))
      value = right.result(graph_.call_of(id), node.output, [&] { return node.run(call()); });
    if (value) changed[id] = *value;
  }
  return value_of(target_);
}

}  // namespace goldshard
