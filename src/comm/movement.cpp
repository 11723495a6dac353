// The collectives that move tensors and change no bit. Each takes one rendezvous.

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/views.hpp>

#include "comm/call.hpp"
#include "comm/hubs.hpp"
#include "comm/pieces.hpp"
#include "comm/ring_cost.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

Call begin(const Tensor& x, const Group& group, Signature signature) {
  signature.shape = &x.shape();
  signature.dtype = x.dtype();
  return {Communicator::membership_of(group), std::move(signature)};
}

Call begin_at_root(std::string_view name, const Tensor& x, const Group& group,
                   const RootOptions& options, std::string_view more = {}) {
  Communicator::membership_of(group).check_rank(name, "root", options.root);
  return begin(x, group,
               {.name = name, .options = text("root ", options.root, more), .tag = options.tag});
}

// In a ring, a rank passes on every piece but that of the next rank.
std::vector<Tensor> gather_everywhere(const Call& call, const Tensor& x) {
  std::vector<Tensor> pieces = call.all_gather(x);
  std::int64_t bytes = -pieces[call.neighbour(1)].byte_count();
  for (const Tensor& piece : pieces) bytes += piece.byte_count();
  call.done(bytes);
  return pieces;
}

Tensor scatter_pieces(const Call& call, const Tensor& x, int axis,
                      const std::vector<std::int64_t>& sizes, int root) {
  // A copy, so that no rank keeps the root's whole tensor alive.
  Tensor piece = clone(call.scatter(split(x, axis, sizes), root));
  call.done(call.rank() == root ? all_but_own_piece(x.byte_count(), sizes, root) : 0);
  return piece;
}

}  // namespace

Tensor broadcast(const Tensor& x, const Group& group, const RootOptions& options) {
  const Call call = begin_at_root("broadcast", x, group, options);
  const std::vector<Tensor> copies(call.size(), call.rank() == options.root ? contiguous(x) : x);
  Tensor result = call.scatter(copies, options.root);
  call.done(call.neighbour(1) == options.root ? 0 : x.byte_count());
  return result;
}

Tensor all_gather(const Tensor& x, const Group& group, const TagOptions& options) {
  return stack(gather_everywhere(begin(x, group, {.name = "all_gather", .tag = options.tag}), x));
}

Tensor gather_tensor(const Tensor& x, const Group& group, int axis, const TagOptions& options) {
  axis = checked_axis("gather_tensor", x.shape(), axis);
  const Call call = begin(x, group, {.name = "all_gather", .free_axis = axis, .tag = options.tag});
  const std::vector<Tensor> pieces = gather_everywhere(call, x);
  return pieces.size() == 1 ? x : concatenate(pieces, axis);
}

Tensor gather_through_first(const Tensor& x, const std::vector<std::int64_t>& rows,
                            const Group& group, const TagOptions& options) {
  const Call call = begin(
      x, group,
      {.name = "all_gather", .free_axis = 0, .options = "through rank 0", .tag = options.tag});
  const bool is_hub = call.rank() == 0;
  std::vector<Tensor> pieces(is_hub ? call.size() : 1);
  pieces[0] = x;
  pieces = call.through_hubs(pieces);
  Tensor whole =
      call.through_hubs(std::vector(pieces.size(), is_hub ? concatenate(pieces, 0) : Tensor()))[0];
  call.done(whole.byte_count() - slice(whole, 0, range_of(rows, call.neighbour(1))).byte_count());
  return whole;
}

std::optional<Tensor> gather(const Tensor& x, const Group& group, const RootOptions& options) {
  const Call call = begin_at_root("gather", x, group, options);
  const std::vector<Tensor> pieces = call.gather(x, options.root);
  call.done(pieces.empty() ? x.byte_count() : 0);
  return pieces.empty() ? std::nullopt : std::optional(stack(pieces));
}

Tensor scatter(const Tensor& x, const Group& group, const RootOptions& options) {
  if (x.ndim() == 0 || x.size(0) != group.size()) {
    refuse("scatter: got ", describe(x), ", but needs one row for each of ", group.size(),
           " ranks; to cut an axis into pieces, use scatter_tensor");
  }
  const Call call = begin_at_root("scatter", x, group, options);
  const std::vector<std::int64_t> rows(group.size(), 1);
  return reshape(scatter_pieces(call, x, 0, rows, options.root), without_axis(x.shape(), 0));
}

Tensor scatter_tensor(const Tensor& x, const Group& group, int axis,
                      const ScatterOptions& options) {
  constexpr std::string_view name = "scatter_tensor";
  axis = checked_axis(name, x.shape(), axis);
  const std::vector<std::int64_t> sizes = piece_sizes(name, x, axis, group.size(), options.sizes);
  const RootOptions rooted{options.root, options.tag};
  const Call call = begin_at_root(name, x, group, rooted, text(", axis ", axis, ", sizes ", sizes));
  return scatter_pieces(call, x, axis, sizes, options.root);
}

Tensor all_to_all(const Tensor& x, const Group& group, const AllToAllOptions& options) {
  constexpr std::string_view name = "all_to_all";
  const int axis = checked_axis(name, x.shape(), options.axis);
  const std::vector<std::int64_t> sizes = piece_sizes(name, x, axis, group.size(), options.sizes);
  Signature signature{.name = name, .options = text("axis ", axis), .tag = options.tag};
  if (!options.sizes.empty()) signature.free_axis = axis;
  const Call call = begin(x, group, std::move(signature));
  Tensor result = concatenate(call.all_to_all(split(x, axis, sizes)), axis);
  call.done(all_but_own_piece(x.byte_count(), sizes, call.rank()));
  return result;
}

void barrier(const Group& group, const TagOptions& options) {
  const Call call(Communicator::membership_of(group), {.name = "barrier", .tag = options.tag});
  call.agree();
  call.done(0);
}

}  // namespace goldshard
