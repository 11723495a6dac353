#pragma once

#include "compare/replay/step.hpp"
#include "judge/statistics/arrays.hpp"

// The two kinds of node: an entry of the op table, and a step that only the replay has.
namespace goldshard::replay {

using namespace arrays;
using bounds::computing_in;
using bounds::Rounding;

using Compute = std::function<Tensor(const OpCall&)>;
using Stddev = std::function<Tensor(const OpCall&, const Tensor& result)>;

/// What makes an entry fit its place.
struct Fitting {
  /// Turns the node's inputs into the entry's.
  std::function<void(OpCall&)> prepare = {};
  /// Moves the elements of each result, given the node's own call.
  std::function<Tensor(const Tensor&, const OpCall&)> arrange = {};
  /// Into how many parts ranks and micro-batches split its sums.
  std::int64_t parts = 1;
};

[[nodiscard]] Node entry_node(const Setting& setting, const Op& op, Inputs inputs,
                              const Fitting& fitting = {});

/// Has `around(inner, call)` take the place of its `run`, its formula and each of its mistakes.
[[nodiscard]] Node wrapped(Node node,
                           const std::function<NamedTensors(const Function&, OpCall)>& around);

/// Without a σ, it rounds nothing.
[[nodiscard]] Node own_node(Inputs inputs, const Compute& compute, const Stddev& stddev = {});
[[nodiscard]] Mistake own_mistake(std::string cause, std::string claim, const Compute& compute);
/// A node that only moves the elements of `x`.
[[nodiscard]] Node moved(NodeId x, const std::function<Tensor(const Tensor&)>& move);

/// The σ of `count` roundings of each element.
[[nodiscard]] Tensor rounded(const Tensor& x, const Rounding& precision, double count = 1);

/// A few samples miss the tails of a softmax: the exponential's growth beyond its slope, and the
/// errors of two rivals, which often cancel in all of them. So its formula gets this share of its
/// inputs' peak σ too. Where that is sampled, it adds a sixth to the σ of a linear step.
inline constexpr double unsampled_share = 0.25;

}  // namespace goldshard::replay
