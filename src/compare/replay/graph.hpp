#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "judge/ops/op.hpp"
#include "train/job.hpp"

// A training step as a graph. Each node knows its true value given its inputs, how far correct
// rounding may stray from that, and the ways in which people get it wrong. Most are entries of the
// op table, which entry.hpp places in the step.
namespace goldshard::replay {

using NodeId = int;
using NodeIds = std::vector<NodeId>;
/// By the names that the node's call has for them.
using Inputs = std::map<std::string, NodeId>;
using Function = std::function<NamedTensors(OpCall)>;

/// Beside a result, a formula gives its σ, and perhaps the part of that which all its elements may
/// share. As named tensors, all three go through whatever only moves a result's elements.
[[nodiscard]] inline std::string stddev_of(const std::string& result) {
  return result + " stddev";
}
[[nodiscard]] inline std::string in_all_of(const std::string& result) {
  return result + " in all";
}

enum class Role {
  given,  ///< Comes from the golden folder: tokens, masks and weights.
  step,
  layer,   ///< A step with a weight. To replay across one that was not dumped weakens a verdict.
  update,  ///< Too steep for sampling: its σ includes what its inputs' σ lead to.
};

/// What is granted unasked to a sum that some correct kernels add up in the run's 16 bits.
struct Grant {
  Tensor error_stddev;
  /// Of each sum, or of its terms if they cancel.
  Tensor size;
};

struct Node {
  Inputs inputs;
  /// In f32. It gives the noisy samples, and what follows from a mistake upstream.
  Function run;
  /// Empty if nothing is rounded.
  Function formula = {};
  /// Those of its place in the step, and those of its entry, which depend on the call and on any
  /// dumped result.
  Mistakes mistakes = {};
  std::function<Mistakes(OpCall, const NamedTensors&)> entry_mistakes = {};
  /// Its call, apart from those inputs.
  OpCall call;
  /// Which of the call's results it is. The nodes for the others come in a row after the first,
  /// and are evaluated with it.
  std::string output = "out";
  std::optional<NodeId> first_of_call = {};
  Role role = Role::step;
  /// How much of its inputs' σ the formula gets, if it is too steep for samples alone.
  double inherited_share = 0;
  /// Inputs whose σ it can take whole. While that is only their own rounding, they need no samples.
  std::set<std::string> follows = {};
  /// Whether it may round a constant for all elements alike, and its formula does not say so.
  bool has_constants = true;
  /// Its σ counts only if an input has noise: it is exact, but jumps.
  bool only_amplifies = false;
  /// For a value that belongs in f32: the roundings to grant a run that keeps it in its own dtype.
  double narrow_roundings = 0;
  /// How much larger than the result the values may be that such a run rounds.
  double narrow_operand = 0;
  std::function<Grant(const OpCall&, const Tensor& result)> grant = {};

  [[nodiscard]] Tensor compute(const OpCall& given) const { return run(given).at(output); }
  /// Its call, with `value_of` each input.
  [[nodiscard]] OpCall call_with(const std::function<Tensor(NodeId)>& value_of) const {
    OpCall whole = call;
    for (const auto& [name, input] : inputs) whole.inputs[name] = value_of(input);
    return whole;
  }
  [[nodiscard]] Mistakes all_mistakes(const OpCall& given, const NamedTensors& dumped = {}) const {
    Mistakes all = entry_mistakes ? entry_mistakes(given, dumped) : Mistakes();
    all.insert(all.end(), mistakes.begin(), mistakes.end());
    return all;
  }
  /// Adds the mistake of making the right computation on a wrong call.
  Mistake& add_mistake(std::string cause, std::string claim,
                       const std::function<void(OpCall&)>& edit) {
    const auto right = [run = run](const OpCall& wrong, const Group&) { return run(wrong); };
    return mistakes.emplace_back(wrong_call(right, std::move(cause), std::move(claim), edit));
  }
};

/// Another correct interpretation of a name.
struct Alternative {
  NodeId node;
  std::string meaning;
  /// The node has a number for each data-parallel rank.
  bool is_by_data_rank = false;
};

/// A name in the files. Several may refer to one node.
struct Label {
  std::string name;
  NodeId node;
  std::vector<Alternative> alternatives = {};
};

struct StepGraph {
  /// Each comes after its inputs, and not before those of its labels' alternatives.
  std::vector<Node> nodes;
  /// In execution order.
  std::vector<Label> labels;

  NodeId add(Node node) {
    nodes.push_back(std::move(node));
    return static_cast<NodeId>(nodes.size()) - 1;
  }
  /// Adds a node for each of these results of one call.
  NodeIds add_results(Node node, const std::vector<std::string>& results) {
    node.call.wanted = {results.begin(), results.end()};
    node.first_of_call = static_cast<NodeId>(nodes.size());
    NodeIds ids;
    for (const std::string& result : results) {
      node.output = result;
      ids.push_back(add(node));
    }
    return ids;
  }
  [[nodiscard]] NodeId call_of(NodeId node) const {
    return nodes[node].first_of_call.value_or(node);
  }
  NodeId label(NodeId node, std::string name, std::vector<Alternative> alternatives = {}) {
    labels.push_back({std::move(name), node, std::move(alternatives)});
    return node;
  }
};

}  // namespace goldshard::replay
