#include "compare/selection.hpp"

#include <algorithm>
#include <iterator>

#include "compare/replay/step.hpp"
#include "core/text.hpp"

namespace goldshard {

std::vector<std::string> names_made(Phase until, const ModelConfig& config, const Recipe& recipe) {
  std::vector<std::string> names = replay::execution_order(config, recipe);
  if (until == Phase::update) return names;
  const auto last =
      std::find(names.begin(), names.end(), until == Phase::forward ? "loss" : "grad_norm");
  return {names.begin(), last + 1};
}

SelectedNames select_names(const Job& job, const Selection& selection) {
  const auto& [until, only] = selection;
  const std::vector<std::string> all = names_made(until, job.model.config, job.recipe);
  if (only.empty()) return {all, {all.begin(), all.end()}};
  std::set<std::string> names;
  for (const std::string& pattern : only) {
    const auto fits = [&](const std::string& name) { return matches(pattern, name); };
    if (std::none_of(all.begin(), all.end(), fits)) {
      refuse("--only ", excerpt(pattern), " matches no tensor",
             until == Phase::update ? "" : " before --until stops the step",
             "; a pattern must match a whole name, such as ", all[all.size() - 3]);
    }
    std::copy_if(all.begin(), all.end(), std::inserter(names, names.end()), fits);
  }

  const replay::Setting setting{job.model.config, job.recipe};
  const replay::StepGraph step = replay::step_graph(setting);
  std::vector<bool> is_named(step.nodes.size());
  std::vector<bool> is_wanted(step.nodes.size());
  for (const replay::Label& label : step.labels) {
    is_named[label.node] = true;
    if (names.contains(label.name)) is_wanted[label.node] = true;
  }
  std::vector<bool> is_read(step.nodes.size());
  for (std::size_t id = step.nodes.size(); id-- > 0;) {
    if (!is_wanted[id] && (is_named[id] || !is_read[id])) continue;
    for (const auto& [name, input] : step.nodes[id].inputs) is_read[input] = true;
  }
  for (const auto& [name, node, alternatives] : step.labels) {
    const bool is_needed = is_read[node] || step.nodes[node].role == replay::Role::given;
    if (is_needed && graph::parameter_of(name) != name) names.insert(name);
  }
  return {all, names};
}

}  // namespace goldshard
