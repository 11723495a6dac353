#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/linear.hpp>
#include <goldshard/parallel/regions.hpp>

#include "autodiff/linear.hpp"
#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"
#include "nn/linear_inputs.hpp"
#include "parallel/low_precision.hpp"
#include "parallel/placement.hpp"

namespace goldshard {
namespace {

constexpr const char* row_layer = "RowParallelLinear";

Linear row_shard(const Linear& dense, const Group& group, const Sharding& sharding) {
  if (!sharding.fused.empty()) refuse(row_layer, ": input features cannot be fused");
  const auto ranges = shard_ranges(dense.weight().value().size(dense.in_axis()), group, sharding,
                                   row_layer, "input features");
  std::optional<Parameter> bias;
  if (dense.bias()) bias = replica_of(*dense.bias());
  return Linear(shard_of(dense.weight(), group, dense.in_axis(), ranges), bias, dense.layout());
}

Variable own_features(const Variable& x, RowInput input, const Linear& local, const Group& group) {
  const Slice& part = local.weight().slice();
  const std::int64_t total = part.global_shape()[local.in_axis()];
  if (input == RowInput::split) {
    const std::int64_t own = local.weight().value().size(local.in_axis());
    if (x.value().size(-1) == own) return x;
    refuse(row_layer, ": this rank holds ", own, " of ", total, " input features, but was given ",
           describe(x.value()), "; to pass all of them, use RowInput::whole");
  }
  if (x.value().size(-1) != total) {
    refuse(row_layer, ": a whole input has ", total, " features, but this is ",
           describe(x.value()));
  }
  // Not a scatter, which would round the gradient before that of any other use of `x` has joined.
  return slice(copy_to_region(x, group), -1, part.ranges(local.in_axis())[0]);
}

}  // namespace

RowParallelLinear::RowParallelLinear(Group group, Linear local, RowOptions options)
    : group_(std::move(group)), local_(std::move(local)), options_(std::move(options)) {
  require_tensor_split(row_layer, local_.weight(), group_);
}

RowParallelLinear::RowParallelLinear(const Linear& dense, const Group& group,
                                     const RowOptions& options)
    : RowParallelLinear(group, row_shard(dense, group, options.sharding), options) {}

RowParallelLinear RowParallelLinear::from_shards(Linear local, const Group& group,
                                                 const RowOptions& options) {
  require_cut(row_layer, local.weight(), local.in_axis(), group, options.sharding);
  return {group, std::move(local), options};
}

Tensor round_row_sum(const Sum& sum, DType dtype, const Group& group, std::optional<int> axis,
                     const std::string& weight) {
  const RoundOptions named{.tag = weight};
  if (!axis) return sum.round(dtype, named);
  const std::int64_t length = sum.shape()[checked_axis(row_layer, sum.shape(), *axis)];
  return sum.round_scattered(dtype, group, *axis, balanced_sizes(length, group.size()), named);
}

Variable RowParallelLinear::operator()(const Variable& x) const {
  const std::optional<int> axis = options_.sequence_axis;
  if (axis && checked_axis(row_layer, x.shape(), *axis) + 1 == x.value().ndim())
    refuse(row_layer, ": the sequence axis ", *axis, " is that of the features of ",
           describe(x.value()));
  const Variable features = own_features(x, options_.input, local_, group_);
  const LinearTerms terms =
      terms_of(local_, features, group_, local_.in_axis(), options_.precision);

  // Each rank has some of the products. All have the bias, which counts once.
  const Sum sum = terms.product().partial_over(group_) + terms.bias();
  const Tensor y = round_row_sum(sum, x.dtype(), group_, axis, local_.weight().name());

  const auto derivative = [=, group = group_, tag = tag_of_last_call(group_)](const Tensor& dy) {
    return terms.gradients(axis ? gather_tensor(dy, group, *axis, {.tag = tag}) : dy);
  };
  const Variable result =
      record(OpKind::local, "linear", y, inputs_of(local_, features), derivative);
  return crossed({group_, Held::parts, axis ? Held::parts : Held::whole},
                 indexed(indexing_of(options_.precision), result));
}

}  // namespace goldshard
