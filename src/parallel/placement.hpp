#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include <goldshard/parallel/context.hpp>
#include <goldshard/parallel/sharding.hpp>

namespace goldshard {

/// The public `shard_ranges`, with errors that name the `layer` and the axis's `items`.
[[nodiscard]] std::vector<Range> shard_ranges(std::int64_t size, const Group& group,
                                              const Sharding& sharding, std::string_view layer,
                                              std::string_view items = "indices");

/// Every rank's `size`. Collective, but counted as set-up and not as traffic.
[[nodiscard]] std::vector<std::int64_t> sizes_on_ranks(std::int64_t size, const Group& group);

[[nodiscard]] std::int64_t total_of(const std::vector<std::int64_t>& sizes);

/// Names the backward half of the collective that has just run, so that ranks cannot mix up two.
[[nodiscard]] std::string tag_of_last_call(const Group& group);

/// A shard that does not know its group would be miscounted in the gradient norm.
void require_split(std::string_view layer, const Parameter& parameter, const Group& group);

/// The same for a layer whose ranks share their samples, which optimizers then know.
void require_tensor_split(std::string_view layer, const Parameter& parameter, const Group& group);

/// For `from_shards`: a `sharding` that is not the default must be how `weight` was cut on `axis`.
void require_cut(std::string_view layer, const Parameter& weight, int axis, const Group& group,
                 const Sharding& sharding);

/// Throws CommError unless all ranks pass the same integer `ids`. Collective, as set-up.
void require_same_ids(std::string_view what, const Tensor& ids, const Group& group);

/// Where each output feature lies once the ranks' `part`s of a weight's `axis` are gathered. That
/// joins them in rank order, which interleaves the parts of a fused weight. Collective.
[[nodiscard]] Tensor dense_order(std::string_view layer, const std::string& weight,
                                 const Slice& part, int axis, const Group& group);

/// A copy with a gradient of its own, so that ranks can start from one dense layer.
[[nodiscard]] Parameter replica_of(const Parameter& dense);

/// What `ContextSplit::positions` is on a `rank` of so many.
[[nodiscard]] std::vector<Range> context_positions(std::int64_t length, int ranks, int rank,
                                                   ContextOrder order);

/// The output of a row layer with that `weight`: whole, or this rank's share of a sequence `axis`.
[[nodiscard]] Tensor round_row_sum(const Sum& sum, DType dtype, const Group& group,
                                   std::optional<int> axis, const std::string& weight);

}  // namespace goldshard
