#pragma once

#include <functional>
#include <vector>

#include <goldshard/tensor/views.hpp>

#include "compare/replay/entry.hpp"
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
  /// How far other ranks' copies are from `value`, if any differs. Each rank goes on with its own.
  std::optional<Tensor> spread = {};
};

/// `observed` where it is covered, and `computed` elsewhere.
[[nodiscard]] Tensor overlay(const Observation& observed, const Tensor& computed);

/// Evaluates a graph in order, and keeps each value only while something needs it.
class Replay {
 public:
  /// Only the nodes of `labels`, and those that they depend on, will be evaluated.
  /// A product's operands may all be cut off by the share `cut`.
  Replay(const StepGraph& graph, const std::vector<const Label*>& labels, DType dtype,
         double cut = 0);

  /// Shows `judge` each node that has one of those labels. It returns what the dump holds instead.
  using Judge = std::function<std::optional<Observation>(NodeId, const Prediction&)>;
  void run(const Judge& judge);

  // From within `judge`: an alternative of the node that is being judged, and that node's call.
  [[nodiscard]] Prediction expect(NodeId alternative);
  [[nodiscard]] OpCall call_of(NodeId node) const;

 private:
  struct Estimate {
    Tensor value;
    std::vector<Tensor> samples = {};
    Tensor error_stddev = zeros({});
    Tensor in_all = zeros({});
    /// The share by which all its values may be off together, which its samples do not show.
    double drift = 0;
    int undumped_layers = 0;
    /// Whether `value` is kept in the 16 bits that it was dumped in.
    bool is_packed = false;
    bool cancels = false;
    bool inherits_noise = false;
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

  /// The results of the call that was evaluated last.
  struct Evaluated {
    NodeId call = -1;
    NamedTensors results = {};
    std::vector<NamedTensors> samples = {};
  };

  void note_reads(NodeId reader, const Node& node);
  [[nodiscard]] Estimate evaluate(NodeId id);
  [[nodiscard]] Prediction expectation(NodeId id, const Estimate& estimate) const;
  void step(NodeId id, const Judge& judge);
  void adopt(NodeId id, Estimate& estimate, const Observation& observed) const;

  const StepGraph& graph_;
  DType dtype_;
  double cut_;
  std::vector<Use> uses_;
  std::vector<Estimate> estimates_;
  Evaluated last_;
};

}  // namespace goldshard::replay
