#include <algorithm>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "nn/linear_inputs.hpp"
#include "parallel/low_precision.hpp"
#include "parallel/placement.hpp"

namespace goldshard {
namespace {

constexpr const char* column_layer = "ColumnParallelLinear";

Linear column_shard(const Linear& dense, const Group& group, const Sharding& sharding) {
  const auto ranges = shard_ranges(dense.weight().value().size(dense.out_axis()), group, sharding,
                                   column_layer, "output features");
  std::optional<Parameter> bias;
  if (dense.bias()) bias = shard_of(*dense.bias(), group, 0, ranges);
  return Linear(shard_of(dense.weight(), group, dense.out_axis(), ranges), bias, dense.layout());
}

}  // namespace

Tensor dense_order(std::string_view layer, const std::string& weight, const Slice& part, int axis,
                   const Group& group) {
  const std::int64_t total = part.global_shape()[axis];
  const Tensor mine = slice(arange(total), Slice({total}).with(0, part.ranges(axis)));
  const auto gathered = gather_tensor(mine, group, 0, {.tag = weight}).to_vector<std::int64_t>();
  std::vector<std::int64_t> order(total, -1);
  for (std::int64_t i = 0; i < std::ssize(gathered); ++i) order.at(gathered[i]) = i;
  if (std::ssize(gathered) != total || std::count(order.begin(), order.end(), -1) > 0) {
    refuse(layer, ": the ranks' shards of \"", weight, "\" do not hold each of its ", total,
           " output features once");
  }
  return Tensor::from_vector({total}, order);
}

ColumnParallelLinear::ColumnParallelLinear(Group group, Linear local, const ColumnOptions& options)
    : group_(std::move(group)), local_(std::move(local)), precision_(options.precision) {
  for (const Parameter& parameter : parameters())
    require_tensor_split(column_layer, parameter, group_);
  if (options.gather_output && group_.size() > 1) {
    const Parameter& weight = local_.weight();
    dense_order_ =
        dense_order(column_layer, weight.name(), weight.slice(), local_.out_axis(), group_);
  }
}

ColumnParallelLinear::ColumnParallelLinear(const Linear& dense, const Group& group,
                                           const ColumnOptions& options)
    : ColumnParallelLinear(group, column_shard(dense, group, options.sharding), options) {}

ColumnParallelLinear ColumnParallelLinear::from_shards(Linear local, const Group& group,
                                                       const ColumnOptions& options) {
  require_cut(column_layer, local.weight(), local.out_axis(), group, options.sharding);
  return {group, std::move(local), options};
}

Variable ColumnParallelLinear::operator()(const Variable& x) const {
  const Variable copy = copy_to_region(x, group_);
  const Variable y = indexed(indexing_of(precision_),
                             linear(terms_of(local_, copy, group_, local_.out_axis(), precision_),
                                    inputs_of(local_, copy)));
  return dense_order_ ? take(gather_from_region(y, group_, -1), -1, *dense_order_) : y;
}

}  // namespace goldshard
