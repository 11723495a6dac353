// Passing keys round a ring would hold less, but its running softmax has other bits.

#include <goldshard/parallel/context.hpp>

#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/parallel/regions.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/node.hpp"
#include "core/text.hpp"
#include "parallel/placement.hpp"

namespace goldshard {
namespace {

// `rotary` without positions counts up from its first one. A first one other than 0 may hold an
// offset.
void require_own_positions(const Variable& x, const std::vector<Range>& own) {
  const Node* node = Node::of(x).get();
  while (!node->indexing.first_position && !node->inputs.empty() && node->crossings.empty() &&
         node->inputs[0]->value.shape() == x.shape())
    node = node->inputs[0].get();
  const std::optional<std::int64_t> first = node->indexing.first_position;
  if (!first || x.value().numel() == 0 || (own.size() == 1 && (*first != 0 || own[0].begin == 0)))
    return;
  refuse("ContextSplit: rotary has numbered this rank's positions from ", *first,
         " without a gap, but they start with ", own[0], "; give it RotaryOptions::positions");
}

}  // namespace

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
  require_own_positions(x, positions_);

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
  if (!options.query_places.empty() && options.query_places != positions_)
    refuse("ContextSplit: the queries are this rank's positions, so leave out query_places");
  options.query_places = positions_;
  Indexing indexing;
  if (options.dropout.probability != 0 && !options.dropout.slice && q.value().ndim() == 4) {
    options.dropout.slice =
        Slice({q.shape()[0], q.shape()[2], length_, length_}).with(2, positions_);
    indexing.mask_fits = group_.members();
  }
  const Variable keys = copy_to_region(gather(k), group_);
  const Variable values = copy_to_region(gather(v), group_);
  if (group_.size() > 1) require_own_positions(q, positions_);
  return crossed({group_, Held::parts, Held::parts},
                 indexed(indexing, goldshard::attention(q, keys, values, options)));
}

}  // namespace goldshard
