#include <goldshard/parallel/quantized_linear.hpp>

#include <numeric>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "parallel/placement.hpp"

namespace goldshard {
namespace {

constexpr const char* column_name = "QuantizedColumnParallelLinear";

Slice own_rows(const QuantizedLinear& dense, const Group& group, const Sharding& sharding) {
  const Shape shape = dense.weight().shape();
  return Slice(shape).with(0,
                           shard_ranges(shape[0], group, sharding, column_name, "output features"));
}

Slice own_columns(const QuantizedLinear& dense, const Group& group, Sharding sharding) {
  const std::int64_t size = dense.weight().format().group_size;
  const std::string layer = text("QuantizedRowParallelLinear with quantization groups of ", size);
  if (!sharding.fused.empty()) refuse(layer, ": input features cannot be fused");
  if (sharding.unit > 0) sharding.unit = std::lcm(sharding.unit, size);
  const Shape shape = dense.weight().shape();
  return Slice(shape).with(1, shard_ranges(shape[1], group, sharding, layer, "input features"));
}

QuantizedLinear part_of(const QuantizedLinear& dense, const Slice& part) {
  std::optional<Tensor> bias = dense.bias();
  if (bias) bias = clone(slice(*bias, Slice(bias->shape()).with(0, part.ranges(0))));
  return {dense.name(), slice(dense.weight(), part), bias};
}

// The parameters last for one call alone, so their gradients are never evaluated.
Linear decoded(const QuantizedLinear& local, const Slice& part, const Group& group,
               int split_axis) {
  const Parameter weight(local.name(), dequantize(local.weight()),
                         {.slice = part, .split_over = {group}});
  if (!local.bias()) return Linear(weight);
  return Linear(weight, Parameter("bias", *local.bias(),
                                  {.split_over = {split_axis == 0 ? group : Group()}}));
}

}  // namespace

QuantizedColumnParallelLinear::QuantizedColumnParallelLinear(const QuantizedLinear& dense,
                                                             const Group& group,
                                                             const ColumnOptions& options)
    : group_(group),
      part_(own_rows(dense, group, options.sharding)),
      local_(part_of(dense, part_)),
      precision_(options.precision) {
  if (options.gather_output && group.size() > 1) {
    dense_order_ = dense_order(column_name, dense.name(), part_, 0, group);
  }
}

Variable QuantizedColumnParallelLinear::operator()(const Variable& x) const {
  ColumnOptions options;
  options.precision = precision_;
  const Variable y =
      ColumnParallelLinear::from_shards(decoded(local_, part_, group_, 0), group_, options)(x);
  return dense_order_ ? take(gather_from_region(y, group_, -1), -1, *dense_order_) : y;
}

QuantizedRowParallelLinear::QuantizedRowParallelLinear(const QuantizedLinear& dense,
                                                       const Group& group,
                                                       const RowOptions& options)
    : group_(group),
      part_(own_columns(dense, group, options.sharding)),
      local_(part_of(dense, part_)),
      options_(options) {
  options_.sharding = {};
}

Variable QuantizedRowParallelLinear::operator()(const Variable& x) const {
  return RowParallelLinear::from_shards(decoded(local_, part_, group_, 1), group_, options_)(x);
}

}  // namespace goldshard
