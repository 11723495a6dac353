#include <goldshard/parallel/sharding.hpp>

#include <numeric>

#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "nn/masters.hpp"
#include "parallel/placement.hpp"
#include "tensor/group_set.hpp"
#include "tensor/set_up.hpp"

namespace goldshard {

std::vector<std::int64_t> sizes_on_ranks(std::int64_t size, const Group& group) {
  std::vector<std::int64_t> sizes;
  for (const Numbers& theirs : all_gather_list(Numbers{size}, group, "shard sizes"))
    sizes.push_back(theirs[0]);
  return sizes;
}

std::int64_t total_of(const std::vector<std::int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
}

void require_split(std::string_view layer, const Parameter& parameter, const Group& group) {
  if (group.size() == 1 || contains(parameter.options().split_over, group)) return;
  refuse(layer, ": the parameter \"", parameter.name(), "\" is not split over group \"",
         group.name(), "\"; make it with parameter_from_shard or shard_of");
}

void require_tensor_split(std::string_view layer, const Parameter& parameter, const Group& group) {
  require_split(layer, parameter, group);
  insert(Masters::node(parameter).tensor_groups, group);
}

void require_cut(std::string_view layer, const Parameter& weight, int axis, const Group& group,
                 const Sharding& sharding) {
  if (sharding.split == Split::even && sharding.unit == 1 && sharding.fused.empty()) return;
  const Slice& held = weight.slice();
  const Slice asked =
      held.with(axis, shard_ranges(held.global_shape()[axis], group, sharding, layer));
  if (asked == held) return;
  refuse(layer, ": the options ask for ", to_string(asked), ", but this rank's shard of \"",
         weight.name(), "\" is ", to_string(held), "; from_shards cuts nothing, so leave them out");
}

void require_same_ids(std::string_view what, const Tensor& ids, const Group& group) {
  if (group.size() == 1) return;
  const auto all = all_gather_list(Numbers{fingerprint(cast(ids, DType::i64))}, group, what);
  for (int rank = 1; rank < group.size(); ++rank) {
    if (all[rank] == all[0]) continue;
    throw CommError(text(what, " differ between ranks 0 and ", rank, " of group \"", group.name(),
                         "\", which must share their tokens"));
  }
}

Parameter replica_of(const Parameter& dense) {
  ParameterOptions options = dense.options();
  options.dtype = dense.value().dtype();
  return {dense.name(), dense.master(), std::move(options)};
}

std::vector<Range> shard_ranges(std::int64_t size, const Group& group, const Sharding& sharding,
                                std::string_view layer, std::string_view items) {
  const std::vector<std::int64_t> parts =
      sharding.fused.empty() ? std::vector{size} : sharding.fused;
  if (total_of(parts) != size)
    refuse(layer, ": the fused parts ", parts, " do not add up to ", size, " ", items);
  const std::int64_t unit = sharding.unit;
  const std::string in_units = unit == 1 ? "" : text(" in runs of ", unit);

  std::vector<Range> ranges;
  std::int64_t start = 0;
  for (const std::int64_t part : parts) {
    if (unit < 1 || part % unit != 0) refuse(layer, ": cannot keep ", part, " ", items, in_units);
    if (sharding.split == Split::even && part / unit % group.size() != 0) {
      refuse(layer, ": cannot split ", part, " ", items, in_units, " evenly over ", group.size(),
             " ranks; choose a rank count that divides ", part / unit, ", or Split::balanced");
    }
    const Range units = balanced_range(part / unit, group.size(), group.rank());
    ranges.push_back({start + units.begin * unit, start + units.end * unit});
    start += part;
  }
  return ranges;
}

std::vector<Range> shard_ranges(std::int64_t size, const Group& group, const Sharding& sharding) {
  return shard_ranges(size, group, sharding, "shard_ranges");
}

Parameter shard_of(const Parameter& dense, const Group& group, int axis,
                   const std::vector<Range>& ranges) {
  if (!dense.slice().is_whole())
    refuse("shard_of: the parameter \"", dense.name(), "\" is a shard already");
  const Slice part = dense.slice().with(axis, ranges);
  ParameterOptions options = dense.options();
  options.dtype = dense.value().dtype();
  options.slice = part;
  options.split_over.push_back(group);
  return {dense.name(), clone(slice(dense.master(), part)), std::move(options)};
}

Parameter shard_of(const Parameter& dense, const Group& group, int axis) {
  const Shape& shape = dense.slice().global_shape();
  const std::int64_t size = shape[checked_axis("shard_of", shape, axis)];
  return shard_of(dense, group, axis, shard_ranges(size, group, {.split = Split::balanced}));
}

Parameter parameter_from_shard(std::string name, const Tensor& shard, const Group& group,
                               int axis) {
  const auto sizes = sizes_on_ranks(shard.size(axis), group);
  const Slice whole(with_size(shard.shape(), axis, total_of(sizes)));
  return {std::move(name),
          shard,
          {.slice = whole.with(axis, range_of(sizes, group.rank())), .split_over = {group}}};
}

}  // namespace goldshard
