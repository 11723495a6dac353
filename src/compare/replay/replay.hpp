#pragma once

#include <functional>
#include <vector>

#include <goldshard/tensor/views.hpp>

#include "compare/replay/graph.hpp"
#include "judge/statistics/mismatch.hpp"

namespace goldshard::replay {

/// What a node should be, given the nearest dumped tensors upstream.
/// Its σ is the node's own rounding, and the noise that it inherits from nodes that were not
/// dumped.
struct Prediction : Expectation {
  bool inherits_noise = false;
  /// How many layers in a row lie between it and dumped tensors.
  int undumped_layers = 0;
  /// The node's own terms cancel to within their rounding, as in the gradient of a key's bias.
  bool cancels = false;
  /// A part of its σ.
  std::optional<Grant> grant = {};
};

/// Dumped values that take the place of a node's own.
struct Observation {
  Tensor value;
  /// 1 where the dump has the element and 0 elsewhere; nothing if it has all.
  std::optional<Tensor> covered = {};
  /// The type that the values were rounded to for the dump, or f32.
  DType stored = DType::f32;
};

/// `observed` where it is covered, and `computed` elsewhere.
[[nodiscard]] Tensor overlay(const Observation& observed, const Tensor& computed);

/// Evaluates a graph in order, and keeps each value only while something needs it.
///
/// Rounding in a node that was not dumped cannot be seen, so it is simulated: a few copies of the
/// computation add noise of each node's σ, and their scatter tells what a later node inherits.
class Replay {
 public:
  /// Only the nodes of `labels`, and those that they depend on, will be evaluated.
  /// A product's operands may all be cut off by the share `cut`.
  Replay(const Graph& graph, const std::vector<const Label*>& labels, DType dtype, double cut = 0);

  /// Shows `judge` each node that has one of those labels. It returns what the dump holds instead.
  using Judge = std::function<std::optional<Observation>(NodeId, const Prediction&)>;
  void run(const Judge& judge);

  // From within `judge`: an alternative of the node that is being judged, and that node's inputs.
  [[nodiscard]] Prediction expect(NodeId alternative) const;
  [[nodiscard]] Values inputs_of(NodeId node) const;

 private:
  struct Estimate {
    Tensor value;
    Values samples = {};
    Tensor error_stddev = zeros({});
    int undumped_layers = 0;
    /// Whether `value` is kept in the 16 bits that it was dumped in.
    bool is_packed = false;
    bool cancels = false;
    std::optional<Grant> grant = {};
  };
  struct Use {
    bool needed = false;
    bool judged = false;
    bool stddev_is_read = false;
    NodeId last_reader = -1;
    NodeId last_sampler = -1;
    /// The inputs of this node and of its alternatives.
    std::vector<NodeId> reads = {};
  };

  void note_reads(NodeId reader, const Node& node);
  [[nodiscard]] Estimate evaluate(NodeId id) const;
  [[nodiscard]] Prediction expectation(NodeId id, const Estimate& estimate) const;
  void step(NodeId id, const Judge& judge);
  void adopt(NodeId id, Estimate& estimate, const Observation& observed) const;

  const Graph& graph_;
  DType dtype_;
  double cut_;
  std::vector<Use> uses_;
  std::vector<Estimate> estimates_;
};

}  // namespace goldshard::replay
