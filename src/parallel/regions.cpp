#include <goldshard/parallel/regions.hpp>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/comm/sums.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/node.hpp"
#include "comm/communicator.hpp"
#include "core/text.hpp"
#include "parallel/placement.hpp"
#include "tensor/set_up.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

auto gather_gradient(const Group& group, int axis, const std::string& tag) {
  return [=](const Tensor& dy) {
    return Gradients{Sum::rounded(gather_tensor(dy, group, axis, {.tag = tag}))};
  };
}

// In strict mode: a sum of rounded values is the dense one only if it has a single addend.
void require_one_addend(const char* op, const Tensor& x, const Group& group) {
  if (!is_strict()) return;
  Tensor addends = zeros(x.shape());
  for (const Tensor& theirs : Reducer::of(group).set_up(not_equal(x, 0), op)) {
    if (theirs.shape() == x.shape()) addends = addends + cast(theirs, DType::f32);
  }
  if (!any(greater(addends, 1))) return;
  refuse("strict: ", op, " adds ", describe(x), " over group \"", group.name(),
         "\", but each rank has rounded its part already (condition 3); add the terms with "
         "RowParallelLinear or Sum::partial_over");
}

// For an op that joins the ranks' `x`.
Crossing exit_of(const Variable& x, const Group& group) {
  Crossing exit{group, Held::parts, Held::whole};
  for (const Numbers& theirs :
       all_gather_list(Numbers{Node::of(x)->needs_gradient}, group, "inputs"))
    exit.reaches_all &= theirs[0] != 0;
  return exit;
}

// The gradient is that of the dense `sum` or `mean`.
Variable total_across(const char* name, const Variable& x, int axis, const Group& group,
                      std::optional<std::int64_t> count) {
  if (count == 0) refuse(name, ": no rank has an element along axis ", axis);
  const Crossing exit = exit_of(x, group);
  const Tensor total = Sum::over(x.value(), {axis})
                           .partial_over(group)
                           .round(x.dtype(), {.divisor = count.value_or(1), .tag = name});
  const auto derivative = [=, shape = x.shape(), wide = wide_dtype(x.dtype())](const Tensor& dy) {
    const Tensor each = broadcast_to(unsqueeze(dy, axis), shape);
    return Gradients{count ? Sum::product(each, full({}, 1 / static_cast<double>(*count), wide))
                           : Sum(each)};
  };
  return crossed(exit, record(OpKind::local, name, total, {x}, derivative));
}

}  // namespace

std::string tag_of_last_call(const Group& group) {
  return text("gradient of call ", Communicator::membership_of(group).calls);
}

Variable copy_to_region(const Variable& x, const Group& group, EqualTerms equal_terms) {
  if (group.size() == 1) return x;
  return crossed({group, Held::whole, Held::copies, equal_terms},
                 record_view(OpKind::local, "copy_to_region", x.value(), {x},
                             [=](const Sum& dy) { return Gradients{dy.partial_over(group)}; }));
}

Variable reduce_from_region(const Variable& x, const Group& group, Algorithm algorithm) {
  if (group.size() == 1) return x;
  const Tensor total = all_reduce(x.value(), group, {.algorithm = algorithm});
  require_one_addend("reduce_from_region", x.value(), group);
  return crossed(exit_of(x, group),
                 record(OpKind::transfer, "reduce_from_region", total, {x},
                        [](const Tensor& dy) { return Gradients{Sum::rounded(dy)}; }));
}

Variable scatter_to_region(const Variable& x, const Group& group, int axis, Split split) {
  const Range mine =
      shard_ranges(x.value().size(axis), group, {.split = split}, "scatter_to_region")[0];
  if (group.size() == 1) return x;
  // A parameter's gradient has more terms to come, from other samples, so it cannot be rounded yet.
  if (Node::of(x)->is_of_parameter) return slice(copy_to_region(x, group), axis, mine);
  return crossed({group, Held::whole, Held::parts},
                 record(OpKind::transfer, "scatter_to_region", slice(x.value(), axis, mine), {x},
                        gather_gradient(group, axis, "gradient of scatter_to_region")));
}

Variable gather_from_region(const Variable& x, const Group& group, int axis) {
  if (group.size() == 1) return x;
  const auto sizes = sizes_on_ranks(x.value().size(axis), group);
  const Tensor whole = gather_tensor(x.value(), group, axis);
  const auto keep_own = [=, dtype = Node::of(x)->gradient_dtype(),
                         tag = tag_of_last_call(group)](const Sum& dy) {
    return Gradients{Sum::rounded(dy.round_scattered(dtype, group, axis, sizes, {.tag = tag}))};
  };
  return crossed(exit_of(x, group),
                 record_view(OpKind::transfer, "gather_from_region", whole, {x}, keep_own));
}

Variable reduce_scatter_to_region(const Variable& x, const Group& group, int axis, Split split,
                                  Algorithm algorithm) {
  if (group.size() == 1) return x;
  const std::int64_t size = x.value().size(axis);
  (void)shard_ranges(size, group, {.split = split}, "reduce_scatter_to_region");  // May refuse.
  const Tensor part = reduce_scatter(
      x.value(), group,
      {.axis = axis, .sizes = balanced_sizes(size, group.size()), .algorithm = algorithm});
  require_one_addend("reduce_scatter_to_region", x.value(), group);
  return crossed({group, Held::parts, Held::parts},
                 record(OpKind::transfer, "reduce_scatter_to_region", part, {x},
                        gather_gradient(group, axis, tag_of_last_call(group))));
}

Variable sum(const Variable& x, int axis, const Group& group) {
  return total_across("sum", x, axis, group, std::nullopt);
}
Variable sum(const Variable& x, const Group& group) {
  return sum(reshape(x, {x.value().numel()}), 0, group);
}

Variable mean(const Variable& x, int axis, const Group& group) {
  return total_across("mean", x, axis, group,
                      total_of(sizes_on_ranks(x.value().size(axis), group)));
}
Variable mean(const Variable& x, const Group& group) {
  return mean(reshape(x, {x.value().numel()}), 0, group);
}

Variable all_to_all(const Variable& x, const Group& group, const AllToAllOptions& options) {
  const Tensor arrived = all_to_all(x.value(), group, options);
  if (group.size() == 1) return x;
  AllToAllOptions back{.axis = options.axis, .tag = tag_of_last_call(group)};
  if (!options.sizes.empty()) {
    for (const Numbers& theirs : all_gather_list(options.sizes, group, "sizes of all_to_all"))
      back.sizes.push_back(theirs[group.rank()]);
  }
  return crossed({group, Held::parts, Held::parts},
                 record_view(OpKind::local, "all_to_all", arrived, {x}, [=](const Sum& dy) {
                   return Gradients{all_to_all(dy, group, back)};
                 }));
}

}  // namespace goldshard
