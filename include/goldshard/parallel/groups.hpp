#pragma once

#include <goldshard/comm/group.hpp>

namespace goldshard {

/// The number of ranks along each axis.
struct ParallelSizes {
  int tensor = 1;
  int data = 1;
  int pipeline = 1;
  int context = 1;
  /// How many of the data · context ranks share out the experts. It adds no ranks.
  int expert = 1;
};

/// One rank's groups, when rank = ((pipeline · data size + data) · context size + context) · tensor
/// size + tensor. By default all are groups of one: the dense run. An optimizer throws
/// InputError if they do not fit together.
struct ParallelGroups {
  Group world = {};
  Group tensor = {};
  /// The ranks that apply the same weights to other tokens, context ranks included.
  Group data = {};
  Group pipeline = {};
  /// The first and the last pipeline stage, which share a tied weight. Other stages are alone.
  Group ends = {};
  /// The two axes of `data`: ranks with other samples, and with other positions of the same ones.
  Group samples = {};
  Group context = {};
  /// Another two: neighbours with other experts, and the ranks that hold the same ones.
  Group expert = {};
  Group expert_data = {};
};

/// Collective. Throws InputError unless the sizes multiply to that of `world`.
[[nodiscard]] ParallelGroups make_parallel_groups(const Group& world, const ParallelSizes& sizes);

}  // namespace goldshard
