#pragma once

#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

#include <goldshard/core/slice.hpp>
#include <goldshard/mesh/mesh.hpp>

namespace goldshard {

/// The mesh axes that cut one dimension of a tensor: none, one, or several, the slowest first.
struct AxisNames {
  AxisNames() = default;
  AxisNames(const char* name) : names{name} {}             // NOLINT(google-explicit-constructor)
  AxisNames(std::string name) : names{std::move(name)} {}  // NOLINT(google-explicit-constructor)
  AxisNames(std::initializer_list<std::string> several) : names(several) {}

  friend bool operator==(const AxisNames&, const AxisNames&) = default;

  std::vector<std::string> names;
};

/// An entry for each of a tensor's first dimensions; the others stay whole. Devices that differ
/// only along an axis that it does not name hold the same shard.
///
///     {"data", "model"}      rows over data, columns over model
///     {{}, "model"}          columns alone
///     {{"data", "model"}}    rows over both
using PartitionSpec = std::vector<AxisNames>;

/// "{{data, model}, {}, seq}".
[[nodiscard]] std::string to_string(const PartitionSpec& spec);

/// Every device holds the whole tensor.
[[nodiscard]] PartitionSpec replicated();
/// Dimension 0 over all axes, so that no two devices hold the same shard.
[[nodiscard]] PartitionSpec fully_split(const Mesh& mesh);
/// Dimension 0 over the axes "data" and "fsdp", of which the mesh needs one; and dimension 1 over
/// "seq", if it has that.
[[nodiscard]] PartitionSpec split_by_batch(const Mesh& mesh);

// These throw InputError if the spec is longer than the shape, names an axis twice or one that the
// mesh lacks, or does not cut each dimension into equal shards.

/// What `device` holds of a tensor.
[[nodiscard]] Slice device_slice(const Shape& global, const Mesh& mesh, const PartitionSpec& spec,
                                 int device);

/// On each dimension, the ranges that any device of `host` holds, in ascending order.
[[nodiscard]] Slice host_slice(const Shape& global, const Mesh& mesh, const PartitionSpec& spec,
                               int host);

/// The shape whose `host_slice` has the shape `local` on every host. That needs any two hosts to
/// hold equally many shards of a dimension, and either the same ones or different ones.
[[nodiscard]] Shape global_shape(const Shape& local, const Mesh& mesh, const PartitionSpec& spec);

}  // namespace goldshard
