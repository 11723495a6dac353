#include <goldshard/comm/sums.hpp>

#include <algorithm>

#include <goldshard/tensor/views.hpp>

#include "comm/call.hpp"
#include "comm/communicator.hpp"
#include "comm/pieces.hpp"
#include "comm/ring_cost.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/group_set.hpp"
#include "tensor/sum_parts.hpp"

namespace goldshard {
namespace {

// Sends piece r of the planes of `x` to rank r, and returns what arrives here.
std::vector<Tensor> swap_planes(const Sum& x, const Group& group, Signature signature, int axis,
                                const std::vector<std::int64_t>& given) {
  const auto sizes = piece_sizes(signature.name, zeros(x.shape()), axis, group.size(), given);
  const Tensor planes = SumParts::planes(x);
  const std::vector<GroupRef>& groups = SumParts::groups(x);
  signature.shape = &x.shape();

  signature.options +=
      text("the terms of a Sum on ", std::ssize(groups) - (contains(groups, group) ? 1 : 0),
           " other groups, axis ", axis);

  const Call call(Communicator::membership_of(group), std::move(signature));
  std::vector<Tensor> arrived = call.all_to_all(split(planes, axis + 1, sizes));
  const std::int64_t element = size_of(planes.size(0) == 1 ? planes.dtype() : DType::f32);
  call.done(all_but_own_piece(numel(x.shape()) * element, sizes, call.rank()));
  return arrived;
}

// Planes that stand for the pieces laid end to end.
Tensor joined_planes(std::vector<Tensor> pieces, int axis) {
  std::int64_t most = 1;
  DType dtype = pieces[0].dtype();
  for (const Tensor& piece : pieces) {
    most = std::max(most, piece.size(0));
    if (piece.dtype() != dtype && dtype != DType::f64)
      dtype = piece.dtype() == DType::f64 ? DType::f64 : DType::f32;
  }
  for (Tensor& piece : pieces)
    piece = concatenate(
        {cast(piece, dtype), zeros(with_size(piece.shape(), 0, most - piece.size(0)), dtype)}, 0);
  return concatenate(pieces, axis + 1);
}

Sum with_other_groups(Sum result, const Sum& x, const Group& group) {
  for (const GroupRef& other : SumParts::groups(x)) {
    if (!contains({group}, other)) result = result.partial_over(other);
  }
  return result;
}

}  // namespace

Sum reduce_scatter(const Sum& x, const Group& group, const ReduceScatterOptions& options) {
  constexpr std::string_view name = "reduce_scatter";
  if (options.op != ReduceOp::sum || options.algorithm != Algorithm::automatic)
    refuse(name, ": a Sum can only be added, and exactly");
  const int axis = checked_axis(name, x.shape(), options.axis);
  const auto sizes = piece_sizes(name, zeros(x.shape()), axis, group.size(), options.sizes);
  if (group.size() == 1) return x;
  // Terms that are not partial over the group count once, as they do in `round`.
  const Sum marked = x + Sum::zero(x.shape()).partial_over(group);
  Sum total = Sum::zero(with_size(x.shape(), axis, sizes[group.rank()]));
  for (const Tensor& piece : swap_planes(
           marked, group,
           {.name = name, .options = text("sizes ", sizes, ", "), .tag = options.tag}, axis, sizes))
    total += SumParts::from_planes(piece);
  return with_other_groups(total.folded(), x, group);
}

Sum all_to_all(const Sum& x, const Group& group, const AllToAllOptions& options) {
  constexpr std::string_view name = "all_to_all";
  const int axis = checked_axis(name, x.shape(), options.axis);
  if (contains(SumParts::groups(x), group))
    refuse(name, ": the Sum is partial over group \"", group.name(),
           "\", so its pieces belong to no one rank; use reduce_scatter");
  Signature signature{.name = name, .tag = options.tag};
  if (!options.sizes.empty()) signature.free_axis = axis;
  const Tensor planes =
      joined_planes(swap_planes(x, group, std::move(signature), axis, options.sizes), axis);
  return with_other_groups(SumParts::from_planes(planes), x, group);
}

void send(const Sum& x, const Group& group, int to, const TagOptions& options) {
  if (!SumParts::groups(x).empty())
    refuse(
        "send: the Sum has terms on other ranks; send it before partial_over, and mark it where it "
        "arrives");
  send(SumParts::planes(x), group, to, {"Sum " + options.tag});
}

Sum receive_sum(const Group& group, int from, const TagOptions& options) {
  return SumParts::from_planes(receive(group, from, {.tag = "Sum " + options.tag}));
}

}  // namespace goldshard
