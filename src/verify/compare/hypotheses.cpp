#include "verify/compare/hypotheses.hpp"

#include <algorithm>
#include <set>

namespace goldshard {

using replay::NodeId;

Hypotheses::Hypotheses(const replay::Graph& graph, NodeId target, const Observe& observe)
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
    wanted.insert(graph.nodes[id].inputs.begin(), graph.nodes[id].inputs.end());
  }
  std::reverse(computed_.begin(), computed_.end());
  for (const NodeId id : computed_) {
    replay::Values inputs;
    for (const NodeId input : graph.nodes[id].inputs) inputs.push_back(values_.at(input));
    Tensor& value = values_[id] = graph.nodes[id].compute(inputs);
    if (partly_dumped.contains(id)) value = overlay(partly_dumped[id], value);
  }
  list_mistakes();
}

// A mistake is tried at its nearest site alone, and at all its sites, as a bug in shared code is.
void Hypotheses::list_mistakes() {
  std::map<std::string, Hypothesis> everywhere;
  for (const NodeId id : std::vector(computed_.rbegin(), computed_.rend())) {
    for (const replay::Mistake& mistake : graph_.nodes[id].mistakes) {
      // Of many mistakes far upstream, one would fit a single number by chance.
      if (id != target_ && (mistake.is_local || values_.at(target_).ndim() == 0)) continue;
      const Hypothesis here{mistake.cause, mistake.claim, {{id, &mistake}}};
      const auto [entry, is_new] = everywhere.try_emplace(mistake.claim, here);
      if (is_new) all_.push_back(here);
      entry->second.sites[id] = &mistake;
    }
  }
  for (const auto& [claim, hypothesis] : everywhere) {
    if (hypothesis.sites.size() > 1) all_.push_back(hypothesis);
  }
}

Tensor Hypotheses::outcome(const Hypothesis& hypothesis, const replay::Share& share) const {
  std::map<NodeId, Tensor> changed;
  for (const NodeId id : computed_) {
    const replay::Node& node = graph_.nodes[id];
    replay::Values inputs;
    bool affected = false;
    for (const NodeId input : node.inputs) {
      affected |= changed.contains(input);
      inputs.push_back((changed.contains(input) ? changed : values_).at(input));
    }
    if (const auto site = hypothesis.sites.find(id); site != hypothesis.sites.end()) {
      changed[id] = site->second->compute(inputs, share);
    } else if (affected) {
      changed[id] = node.compute(inputs);
    }
  }
  return changed.at(target_);
}

}  // namespace goldshard
