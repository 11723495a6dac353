#include <goldshard/parallel/regions.hpp>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/node.hpp"
#include "parallel/placement.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

auto gather_gradient(const Group& group, int axis) {
  return [=](const Tensor& dy) { return Gradients{Sum::rounded(gather_tensor(dy, group, axis))}; };
}

}  // namespace

Variable copy_to_region(const Variable& x, const Group& group) {
  if (group.size() == 1) return x;
  return record_view("copy_to_region", x.value(), {x},
                     [=](const Sum& dy) { return Gradients{dy.partial_over(group)}; });
}

Variable reduce_from_region(const Variable& x, const Group& group, Algorithm algorithm) {
  if (group.size() == 1) return x;
  return record("reduce_from_region", all_reduce(x.value(), group, {.algorithm = algorithm}), {x},
                [](const Tensor& dy) { return Gradients{Sum::rounded(dy)}; });
}

Variable scatter_to_region(const Variable& x, const Group& group, int axis, Split split) {
  const Range mine =
      shard_ranges(x.value().size(axis), group, {.split = split}, "scatter_to_region")[0];
  if (group.size() == 1) return x;
  // A parameter's gradient has more terms to come, from other samples, so it cannot be rounded yet.
  if (Node::of(x)->is_of_parameter) return slice(copy_to_region(x, group), axis, mine);
  return record("scatter_to_region", slice(x.value(), axis, mine), {x},
                gather_gradient(group, axis));
}

Variable gather_from_region(const Variable& x, const Group& group, int axis) {
  if (group.size() == 1) return x;
  const auto sizes = sizes_on_ranks(x.value().size(axis), group);
  const DType dtype = Node::of(x)->is_of_parameter ? wide_dtype(x.dtype()) : x.dtype();
  return record_view(
      "gather_from_region", gather_tensor(x.value(), group, axis), {x}, [=](const Sum& dy) {
        return Gradients{Sum::rounded(dy.round_scattered(dtype, group, axis, sizes))};
      });
}

Variable reduce_scatter_to_region(const Variable& x, const Group& group, int axis, Split split) {
  if (group.size() == 1) return x;
  const std::int64_t size = x.value().size(axis);
  (void)shard_ranges(size, group, {.split = split}, "reduce_scatter_to_region");  // May refuse.
  const Tensor part =
      reduce_scatter(x.value(), group, {.axis = axis, .sizes = balanced_sizes(size, group.size())});
  return record("reduce_scatter_to_region", part, {x}, gather_gradient(group, axis));
}

}  // namespace goldshard
