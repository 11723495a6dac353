#pragma once

#include <vector>

#include <goldshard/mesh/partition_spec.hpp>

// A block is a slice with one range on each axis, as a device's shard is.
namespace goldshard {

/// What two blocks have in common, which may be no element.
[[nodiscard]] Slice common_block(const Slice& a, const Slice& b);

/// Where `block` lies in a local tensor that holds `held`, which contains it.
[[nodiscard]] Slice block_within(const Slice& held, const Slice& block);

/// The blocks of `host`'s devices, in their order, each once.
[[nodiscard]] std::vector<Slice> blocks_of_host(const Shape& global, const Mesh& mesh,
                                                const PartitionSpec& spec, int host);

}  // namespace goldshard
