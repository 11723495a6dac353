#pragma once

#include <map>
#include <string>
#include <vector>

#include "train/explain.hpp"

namespace goldshard {

/// What `explain` would measure on a batch of this shape, derived without running or reading a
/// weight. Ranks have `sends` in place of single calls, and no `weights`. Only the first of each
/// stage has `phases`. `peak` is an estimate for a framework with fused kernels and f32 gradients.
[[nodiscard]] std::vector<ExplainedRank> count(const Job& job, const Shape& batch,
                                               const Layout& layout);

/// A device for each rank, and consecutive ranks in a node. Bandwidths are for one direction.
struct Cluster {
  double tflops = 0;
  /// In GB/s for each device: within its node, and to the other nodes.
  double link = 450;
  double network = 50;
  int node_size = 8;
};

/// The time of a step, if only matrix products and bytes take any.
struct Forecast {
  Timetable passes;
  /// Of the busiest rank: "compute", "waiting", and the name of each group that it sends in.
  std::map<std::string, double> seconds = {};
  /// If nothing overlaps, and if the traffic of weights and their gradients hides behind the
  /// passes.
  double serial = 0;
  double overlapped = 0;
  /// The key in `seconds` that takes longest.
  std::string bound = {};
};

/// Of `count`'s result, into which it points.
[[nodiscard]] Forecast forecast(const std::vector<ExplainedRank>& ranks, const Layout& layout,
                                const Cluster& cluster);

}  // namespace goldshard
