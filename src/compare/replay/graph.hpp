#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include <goldshard/core/slice.hpp>

#include "compare/replay/precision.hpp"
#include "judge/diagnosis/causes.hpp"
#include "train/job.hpp"

// A training step as a graph of small steps. Each node knows its exact value given its inputs, how
// far correct rounding may stray from that, and the ways in which people get it wrong.
namespace goldshard::replay {

using NodeId = int;
using Values = std::vector<Tensor>;

/// What one rank of the dumped run works on.
struct Share {
  Layout layout;
  int rank;
  std::function<Slice(const std::string& name, int rank)> locate;
  /// The value to try, for a mistake whose cause is `epsilon`.
  double epsilon = 0;

  [[nodiscard]] std::vector<Range> held(const std::string& name, int axis) const {
    return locate(name, rank).ranges(axis);
  }
  [[nodiscard]] int index(Axis axis) const { return layout.index(rank, axis); }
  [[nodiscard]] Share peer(Axis axis, int coordinate) const {
    return {layout, layout.peer(rank, axis, coordinate), locate};
  }
};

/// A hypothesis about a wrong tensor.
struct Mistake {
  std::string cause;
  /// Completes "It is what results if". Mistakes with one claim may be made together. A "{}" stands
  /// for an epsilon, which is fitted.
  std::string claim;
  /// The global tensor as a rank that makes the mistake would see it.
  std::function<Tensor(const Values&, const Share&)> compute;
  /// Whether it is tried only on the node's own result, since it is slow or too faint to show
  /// later.
  bool is_local = false;
};

struct Operands {
  const Values& values;
  /// The σ that the inputs come with, if the node `reads_stddevs`.
  const Values& error_stddevs;
  const Tensor& result;
};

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
  std::vector<NodeId> inputs;
  std::function<Tensor(const Values&)> compute;
  /// Empty if nothing is rounded.
  std::function<Tensor(const Operands&)> error_stddev = {};
  std::vector<Mistake> mistakes = {};
  Role role = Role::step;
  bool reads_stddevs = false;
  /// For a value that belongs in f32: the roundings to grant a run that keeps it in its own dtype.
  double narrow_roundings = 0;
  /// How much larger than the result the values may be that such a run rounds.
  double narrow_operand = 0;
  /// For a step that is made in blocks: the node that joins this one's block to the others. A
  /// mistake is made in all of its blocks, and their values are too large to keep.
  std::optional<NodeId> joined_by = {};
  /// Its σ counts only if an input has noise: it is exact, but jumps.
  bool only_amplifies = false;
  std::function<Grant(const Operands&)> grant = {};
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

struct Graph {
  /// Each comes after its inputs, and not before those of its labels' alternatives.
  std::vector<Node> nodes;
  /// In execution order.
  std::vector<Label> labels;

  NodeId add(Node node) {
    nodes.push_back(std::move(node));
    return static_cast<NodeId>(nodes.size()) - 1;
  }
  NodeId label(NodeId node, std::string name, std::vector<Alternative> alternatives = {}) {
    labels.push_back({std::move(name), node, std::move(alternatives)});
    return node;
  }
};

}  // namespace goldshard::replay
