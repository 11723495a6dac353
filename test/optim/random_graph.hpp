#pragma once

#include <cstdint>
#include <map>
#include <string>

#include <goldshard/goldshard.hpp>

namespace goldshard::test {

/// The worst thing that a graph does.
enum class Flaw {
  none,
  /// It is right, but some sum may be rounded twice.
  rounding,
  /// It copies twice, or its ranks make their ops in different orders.
  confusion,
  /// A copy or a `summed_over` is missing or out of place, a dropout has no slice, or replicas
  /// start apart.
  omission,
};

/// What one rank has after a step.
struct Outcome {
  /// Updated weights, and the gradients of the frozen ones and of the input.
  std::map<std::string, Shard> tensors;
  double grad_norm = 0;
  Flaw flaw = Flaw::none;
};

/// A layout and a model, both drawn from a seed. Sizes are so small that many shards are empty.
struct RandomGraph {
  explicit RandomGraph(std::uint32_t number);

  /// One step of training. In a group of one, it is the dense run.
  [[nodiscard]] Outcome run(const Group& world) const;

  std::uint32_t seed;
  ParallelSizes sizes;
  int micro_batches;
  std::int64_t batch;
  std::int64_t width;
  DType dtype;
  bool zero;
  Flaw worst;
  /// Whether the weights named "frozen" are so, or are only left out of the optimizer.
  bool freezes;
};

}  // namespace goldshard::test
