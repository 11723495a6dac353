// all_reduce, reduce and reduce_scatter. The exact, one-shot and two-shot forms all bring the raw
// inputs of an element together on one rank, and differ only in how that rank adds them.

#include <algorithm>
#include <array>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/views.hpp>

#include "comm/algorithms.hpp"
#include "comm/combine.hpp"
#include "comm/pieces.hpp"
#include "comm/ring_cost.hpp"
#include "core/indexing.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

struct Method {
  ReduceOp op;
  Algorithm algorithm;
};

Method choose_method(std::string_view name, const Tensor& x, const Group& group, ReduceOp op,
                     Algorithm algorithm) {
  if (op == ReduceOp::avg && x.dtype() == DType::boolean) {
    refuse(name, ": booleans have no average; cast them first");
  }
  if (algorithm != Algorithm::automatic) return {op, algorithm};
  return {op, group.reduction() == Reduction::exact ? Algorithm::exact : Algorithm::ring};
}

Call begin(std::string_view name, const Tensor& x, const Group& group, Method method,
           std::string_view more, std::string_view tag) {
  std::string options = to_string(method.op);
  if (method.algorithm != Algorithm::exact) options += text(" by ", to_string(method.algorithm));
  options += more;
  Call call(Communicator::membership_of(group), {.name = name,
                                                 .shape = &x.shape(),
                                                 .dtype = x.dtype(),
                                                 .options = std::move(options),
                                                 .tag = tag});
  // The other algorithms begin with a step that meets every rank anyway.
  if (method.algorithm == Algorithm::ring || method.algorithm == Algorithm::tree ||
      method.algorithm == Algorithm::vendor) {
    call.agree();
  }
  return call;
}

// `parts` holds every rank's input, in rank order.
Tensor add_here(const Call& call, std::vector<Tensor> parts, Method method) {
  if (method.algorithm == Algorithm::exact) return combine_exactly(parts, method.op);
  if (method.algorithm == Algorithm::two_shot) {
    std::rotate(parts.begin(), parts.begin() + call.rank(), parts.end());
  }
  return combine_in_f32(parts, method.op);
}

// One shot takes one rendezvous, but every rank adds everything. Two shots share the adding out.
bool takes_one_shot(const Tensor& x, int ranks, Algorithm algorithm) {
  constexpr std::int64_t small_bytes = 64 << 10;
  if (algorithm != Algorithm::exact) return algorithm == Algorithm::one_shot;
  return ranks <= 2 || x.byte_count() * ranks <= small_bytes;
}

Tensor own_chunk(const Call& call, const Tensor& x, Method method) {
  return add_here(call, call.all_to_all(chunks_of(x, call.size())), method);
}

Tensor run_all_reduce(const Call& call, const Tensor& x, Method method) {
  if (method.algorithm == Algorithm::ring) return ring_all_reduce(call, x, method.op);
  if (method.algorithm == Algorithm::tree) return tree_all_reduce(call, x, method.op);
  if (method.algorithm == Algorithm::vendor) {
    return Tensor::from_buffer(x.shape(), x.dtype(), call.vendor_reduce({.op = method.op}, x));
  }
  if (takes_one_shot(x, call.size(), method.algorithm)) {
    return add_here(call, call.all_gather(x), method);
  }
  return reshape(concatenate(call.all_gather(own_chunk(call, x, method)), 0), x.shape());
}

std::optional<Tensor> run_reduce(const Call& call, const Tensor& x, Method method, int root) {
  const bool is_root = call.rank() == root;
  if (method.algorithm == Algorithm::ring) return ring_reduce(call, x, method.op, root);
  if (method.algorithm == Algorithm::tree) return tree_reduce(call, x, method.op, root);
  if (method.algorithm == Algorithm::vendor) {
    const Buffer bytes =
        call.vendor_reduce({.kind = VendorCall::Kind::reduce, .op = method.op, .root = root}, x);
    return is_root ? std::optional(Tensor::from_buffer(x.shape(), x.dtype(), bytes)) : std::nullopt;
  }
  if (takes_one_shot(x, call.size(), method.algorithm)) {
    std::vector<Tensor> parts = call.gather(x, root);
    return is_root ? std::optional(add_here(call, std::move(parts), method)) : std::nullopt;
  }
  const std::vector<Tensor> chunks = call.gather(own_chunk(call, x, method), root);
  return is_root ? std::optional(reshape(concatenate(chunks, 0), x.shape())) : std::nullopt;
}

Tensor run_reduce_scatter(const Call& call, const Tensor& x, Method method, int axis,
                          const std::vector<std::int64_t>& sizes) {
  if (method.algorithm == Algorithm::tree) {
    return clone(slice(tree_all_reduce(call, x, method.op), axis, range_of(sizes, call.rank())));
  }
  std::vector<Tensor> pieces = split(x, axis, sizes);
  if (method.algorithm == Algorithm::ring) return ring_reduce_scatter(call, pieces, method.op);
  if (method.algorithm == Algorithm::vendor) {
    if (std::count(sizes.begin(), sizes.end(), sizes[0]) != call.size()) {
      refuse("reduce_scatter: the vendor algorithm needs equal sizes, not ", sizes);
    }
    const VendorCall vendor{.kind = VendorCall::Kind::reduce_scatter, .op = method.op};
    return Tensor::from_buffer(pieces[0].shape(), x.dtype(),
                               call.vendor_reduce(vendor, stack(pieces)));
  }
  return add_here(call, call.all_to_all(std::move(pieces)), method);
}

}  // namespace

std::string to_string(Algorithm algorithm) {
  constexpr std::array names{"automatic", "exact",    "ring",  "tree",
                             "one_shot",  "two_shot", "vendor"};
  return names.at(static_cast<std::size_t>(algorithm));
}

Tensor all_reduce(const Tensor& x, const Group& group, const AllReduceOptions& options) {
  const Method method = choose_method("all_reduce", x, group, options.op, options.algorithm);
  const Call call = begin("all_reduce", x, group, method, {}, options.tag);
  Tensor result = run_all_reduce(call, x, method);
  call.done(all_reduce_cost(x.byte_count(), call.size()));
  return result;
}

std::optional<Tensor> reduce(const Tensor& x, const Group& group, const ReduceOptions& options) {
  Communicator::membership_of(group).check_rank("reduce", "root", options.root);
  const Method method = choose_method("reduce", x, group, options.op, options.algorithm);
  const Call call = begin("reduce", x, group, method, text(", root ", options.root), options.tag);
  std::optional<Tensor> result = run_reduce(call, x, method, options.root);
  call.done(result ? 0 : x.byte_count());
  return result;
}

Tensor reduce_scatter(const Tensor& x, const Group& group, const ReduceScatterOptions& options) {
  constexpr std::string_view name = "reduce_scatter";
  const int axis = checked_axis(name, x.shape(), options.axis);
  const std::vector<std::int64_t> sizes = piece_sizes(name, x, axis, group.size(), options.sizes);
  const Method method = choose_method(name, x, group, options.op, options.algorithm);
  const Call call =
      begin(name, x, group, method, text(", axis ", axis, ", sizes ", sizes), options.tag);
  Tensor result = run_reduce_scatter(call, x, method, axis, sizes);
  call.done(all_but_own_piece(x.byte_count(), sizes, call.rank()));
  return result;
}

Tensor sync_gradients(const Tensor& gradient, const Group& group) {
  return all_reduce(gradient, group, {.op = ReduceOp::avg});
}

std::vector<Tensor> sync_gradients(const std::vector<Tensor>& gradients, const Group& group) {
  const std::string count = text(gradients.size(), " gradients");
  Call(Communicator::membership_of(group), {.name = "sync_gradients", .options = count}).agree();
  std::vector<Tensor> averages;
  averages.reserve(gradients.size());
  for (const Tensor& gradient : gradients) {
    const std::string tag = text("gradient ", averages.size());
    averages.push_back(all_reduce(gradient, group, {.op = ReduceOp::avg, .tag = tag}));
  }
  return averages;
}

}  // namespace goldshard
