// Passing keys round a ring would hold less, but its running softmax has other bits.

#include <goldshard/parallel/context.hpp>

#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/text.hpp"
#include "parallel/placement.hpp"

namespace goldshard {

std::vector<Range> context_positions(std::int64_t length, int ranks, int rank, ContextOrder order) {
  if (order == ContextOrder::contiguous) return {balanced_range(length, ranks, rank)};
  const std::vector pieces{balanced_range(length, 2 * ranks, rank),
                           balanced_range(length, 2 * ranks, 2 * ranks - 1 - rank)};
  return Slice({length}).with(0, pieces).ranges(0);
}

ContextSplit::ContextSplit(std::int64_t length, Group group, ContextOrder order)
    : length_(length),
      group_(std::move(group)),
      order_(order),
      positions_(context_positions(length, group_.size(), group_.rank(), order)) {}

Tensor ContextSplit::own(const Tensor& whole) const {
  if (whole.ndim() < 2 || whole.size(1) != length_)
    refuse("ContextSplit: needs [B, ", length_, ", ...], not ", describe(whole));
  return slice(whole, Slice(whole.shape()).with(1, positions_));
}

Variable ContextSplit::gather(const Variable& x) const {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> arrives_at(length_);  // Each position, when the ranks' lie end to end.
  for (std::int64_t next = 0; std::ssize(sizes) < group_.size();) {
    const std::int64_t first = next;
    for (const Range range :
         context_positions(length_, group_.size(), static_cast<int>(sizes.size()), order_)) {
      for (std::int64_t position = range.begin; position < range.end; ++position)
        arrives_at[position] = next++;
    }
    sizes.push_back(next - first);
  }
  if (x.value().ndim() < 2 || x.shape()[1] != sizes[group_.rank()])
    refuse("ContextSplit: this rank holds ", sizes[group_.rank()], " of ", length_,
           " positions, but was given ", describe(x.value()));
  if (group_.size() == 1) return x;

  const Tensor whole =
      take(gather_tensor(x.value(), group_, 1), 1, Tensor::from_vector({length_}, arrives_at));
  const auto to_owners = [=, group = group_, dtype = x.dtype(),
                          tag = tag_of_last_call(group_)](const Sum& dy) {
    const Sum by_rank = dy.scatter_add(1, arrives_at, std::ssize(arrives_at));
    return Gradients{Sum::rounded(by_rank.round_scattered(dtype, group, 1, sizes, {.tag = tag}))};
  };
  return crossed({group_, Held::parts, Held::whole},
                 record_view(OpKind::transfer, "ContextSplit::gather", whole, {x}, to_owners));
}

Variable ContextSplit::attention(const Variable& q, const Variable& k, const Variable& v,
                                 AttentionOptions options) const {
  const Variable keys = copy_to_region(gather(k), group_);
  options.query_places = positions_;
  return goldshard::attention(q, keys, copy_to_region(gather(v), group_), options);
}

}  // namespace goldshard
