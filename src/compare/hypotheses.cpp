#include "compare/hypotheses.hpp"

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
  (void)evaluate(computed_, [&](NodeId id, const replay::Values& inputs) {
    Tensor value = graph.nodes[id].compute(inputs);
    if (partly_dumped.contains(id)) value = overlay(partly_dumped[id], value);
    if (!graph.nodes[id].joined_by) values_[id] = value;
    return value;
  });
  list_mistakes();
}

Tensor Hypotheses::evaluate(const std::vector<NodeId>& nodes, const Compute& compute) const {
  std::map<NodeId, NodeId> last_readers;
  for (const NodeId id : nodes) {
    for (const NodeId input : graph_.nodes[id].inputs) last_readers[input] = id;
  }
  std::map<NodeId, Tensor> fresh;
  for (const NodeId id : nodes) {
    replay::Values inputs;
    for (const NodeId input : graph_.nodes[id].inputs)
      inputs.push_back((fresh.contains(input) ? fresh : values_).at(input));
    std::erase_if(fresh, [&](const auto& entry) { return last_readers[entry.first] <= id; });
    fresh[id] = compute(id, inputs);
  }
  return fresh.at(target_);
}

// A mistake is tried at its nearest site alone, and at all its sites, as a bug in shared code is.
void Hypotheses::list_mistakes() {
  struct Sites {
    std::size_t nearest;  // In `all_`.
    NodeId step;
    Hypothesis everywhere;
  };
  std::map<std::string, Sites> by_claim;
  for (const NodeId id : std::vector(computed_.rbegin(), computed_.rend())) {
    const NodeId step = graph_.nodes[id].joined_by.value_or(id);
    for (const replay::Mistake& mistake : graph_.nodes[id].mistakes) {
      // Of many mistakes far upstream, one would fit a single number by chance.
      if (step != target_ && (mistake.is_local || values_.at(target_).ndim() == 0)) continue;
      const Hypothesis nowhere{mistake.cause, mistake.claim, {}};
      const auto [entry, is_new] =
          by_claim.try_emplace(mistake.claim, Sites{all_.size(), step, nowhere});
      if (is_new) all_.push_back(nowhere);
      if (entry->second.step == step) all_[entry->second.nearest].sites[id] = &mistake;
      entry->second.everywhere.sites[id] = &mistake;
    }
  }
  for (const auto& [claim, found] : by_claim) {
    if (found.everywhere.sites.size() > all_[found.nearest].sites.size())
      all_.push_back(found.everywhere);
  }
}

Tensor Hypotheses::outcome(const Hypothesis& hypothesis, const replay::Share& share) const {
  std::set<NodeId> changed;
  for (const NodeId id : computed_) {
    const std::vector<NodeId>& inputs = graph_.nodes[id].inputs;
    if (hypothesis.sites.contains(id) ||
        std::any_of(inputs.begin(), inputs.end(),
                    [&](NodeId input) { return changed.contains(input); }))
      changed.insert(id);
  }
  // What was not kept has to be computed again too.
  for (const NodeId id : std::vector(computed_.rbegin(), computed_.rend())) {
    for (const NodeId input : graph_.nodes[id].inputs) {
      if (changed.contains(id) && !values_.contains(input)) changed.insert(input);
    }
  }
  return evaluate({changed.begin(), changed.end()}, [&](NodeId id, const replay::Values& inputs) {
    const auto site = hypothesis.sites.find(id);
    return site == hypothesis.sites.end() ? graph_.nodes[id].compute(inputs)
                                          : site->second->compute(inputs, share);
  });
}

}  // namespace goldshard
