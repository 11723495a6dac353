#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/linear.hpp>

#include "autodiff/linear.hpp"
#include "core/text.hpp"
#include "nn/linear_inputs.hpp"
#include "parallel/placement.hpp"
#include "parallel/scatter.hpp"

namespace goldshard {
namespace {

constexpr const char* layer_name = "RowParallelLinear";

Linear row_shard(const Linear& dense, const Group& group, const Sharding& sharding) {
  if (!sharding.fused.empty()) refuse(layer_name, ": input features cannot be fused");
  const auto ranges = shard_ranges(dense.weight().value().size(dense.in_axis()), group, sharding,
                                   layer_name, "input features");
  std::optional<Parameter> bias;
  if (dense.bias()) bias = replica_of(*dense.bias());
  return Linear(shard_of(dense.weight(), group, dense.in_axis(), ranges), bias, dense.layout());
}

Variable own_features(const Variable& x, const Linear& local, const Group& group) {
  const Slice& part = local.weight().slice();
  const std::int64_t total = part.global_shape()[local.in_axis()];
  if (x.value().size(-1) != total) {
    refuse(layer_name, ": a whole input has ", total, " features, but this is ",
           describe(x.value()));
  }
  return scatter_range(x, group, -1, part.ranges(local.in_axis())[0]);
}

}  // namespace

RowParallelLinear::RowParallelLinear(Group group, Linear local, RowOptions options)
    : group_(std::move(group)), local_(std::move(local)), options_(std::move(options)) {
  require_split(layer_name, local_.weight(), group_);
}

RowParallelLinear::RowParallelLinear(const Linear& dense, const Group& group,
                                     const RowOptions& options)
    : RowParallelLinear(group, row_shard(dense, group, options.sharding), options) {}

RowParallelLinear RowParallelLinear::from_shards(Linear local, const Group& group,
                                                 const RowOptions& options) {
  return {group, std::move(local), options};
}

Variable RowParallelLinear::operator()(const Variable& x) const {
  const std::optional<int> axis = options_.sequence_axis;
  LinearEnds ends;
  ends.round = [&](const Sum& product, const Sum& bias) {
    const Sum y = product.partial_over(group_) + bias;
    const RoundOptions named{.tag = local_.weight().name()};
    if (!axis) return y.round(x.dtype(), named);
    return y.round_scattered(x.dtype(), group_, *axis,
                             balanced_sizes(x.value().size(*axis), group_.size()), named);
  };
  if (axis) {
    ends.whole_gradient = [group = group_, axis = *axis](const Tensor& dy) {
      return gather_tensor(dy, group, axis);
    };
  }
  const Variable features = options_.input == RowInput::whole ? own_features(x, local_, group_) : x;
  return linear(features, weight_out_in(local_), bias_of(local_), ends);
}

}  // namespace goldshard
