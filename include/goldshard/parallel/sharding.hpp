#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/comm/group.hpp>
#include <goldshard/nn/parameter.hpp>

namespace goldshard {

/// What to do with a size that the number of ranks does not divide.
enum class Split {
  even,      ///< Refuse it.
  balanced,  ///< The first ranks take one more, and the last may get nothing.
};

/// How an axis is cut among ranks.
struct Sharding {
  Split split = Split::even;
  /// Runs of this many indices stay together: the features of a head, say.
  std::int64_t unit = 1;
  /// The sizes of the parts of a fused weight, such as query, key and value. Each part is cut on
  /// its own, and a rank holds its piece of each in turn.
  std::vector<std::int64_t> fused = {};
};

/// This rank's indices of an axis of `size`: one range for each fused part.
[[nodiscard]] std::vector<Range> shard_ranges(std::int64_t size, const Group& group,
                                              const Sharding& sharding = {});

/// A new parameter that holds only the given indices of one axis of `dense`.
[[nodiscard]] Parameter shard_of(const Parameter& dense, const Group& group, int axis,
                                 const std::vector<Range>& ranges);
/// The same for this rank's balanced share of that axis.
[[nodiscard]] Parameter shard_of(const Parameter& dense, const Group& group, int axis);

/// A parameter from a ready shard. The ranks' shards lie along `axis` in rank order. Collective.
[[nodiscard]] Parameter parameter_from_shard(std::string name, const Tensor& shard,
                                             const Group& group, int axis);

}  // namespace goldshard
