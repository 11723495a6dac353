#pragma once

#include <goldshard/comm/group.hpp>

namespace goldshard {

/// The number of ranks along each axis.
struct ParallelSizes {
  int tensor = 1;
  int data = 1;
  int pipeline = 1;
};

/// One rank's groups, when rank = (pipeline index · data + data index) · tensor + tensor index.
/// By default all are groups of one: the dense run.
struct ParallelGroups {
  Group world = {};
  Group tensor = {};
  Group data = {};
  Group pipeline = {};
  /// The first and the last pipeline stage, which share a tied weight. Other stages are alone.
  Group ends = {};
};

/// Collective. Throws InputError unless the sizes multiply to that of `world`.
[[nodiscard]] ParallelGroups make_parallel_groups(const Group& world, const ParallelSizes& sizes);

}  // namespace goldshard
