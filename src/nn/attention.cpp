#include <goldshard/nn/attention.hpp>

#include <algorithm>
#include <utility>

#include <goldshard/autodiff/ops.hpp>

#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "nn/attention_block.hpp"
#include "nn/softmax.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

void check_shapes(const Tensor& q, const Tensor& k, const Tensor& v,
                  const AttentionOptions& options) {
  require_float("attention", q);
  const bool fit = q.ndim() == 4 && k.ndim() == 4 && v.ndim() == 4 &&
                   without_axis(v.shape(), 3) == without_axis(k.shape(), 3) &&
                   k.dtype() == q.dtype() && v.dtype() == q.dtype() && k.size(0) == q.size(0) &&
                   k.size(3) == q.size(3) &&
                   (k.size(2) == q.size(2) || (k.size(2) > 0 && q.size(2) % k.size(2) == 0));
  if (!fit) {
    refuse(
        "attention: needs q [B, T, H, D], k [B, S, KV, D] and v [B, S, KV, E] of one dtype, with "
        "KV dividing H; not ",
        describe(q), ", ", describe(k), " and ", describe(v));
  }
  if (options.causal && q.size(1) > k.size(1)) {
    refuse("attention: ", q.size(1), " causal queries need at least as many keys, not ", k.size(1));
  }
  if (options.window && (*options.window < 1 || !options.causal))
    refuse("attention: a window needs causal attention and a size from 1, not ", *options.window);
  if (options.softcap) require_cap("attention", *options.softcap);
  if (const auto& sinks = options.sinks;
      sinks && (!is_float(sinks->dtype()) || sinks->shape() != Shape{q.size(2)})) {
    refuse("attention: sinks must be floats, one for each of the ", q.size(2), " query heads, not ",
           describe(sinks->value()));
  }
  if (const auto& places = options.query_places;
      !places.empty() && (Slice({k.size(1)}).with(0, places).local_shape()[0] != q.size(1) ||
                          !std::is_sorted(places.begin(), places.end(),
                                          [](Range a, Range b) { return a.begin < b.begin; }))) {
    refuse("attention: query_places must be ", q.size(1), " positions in rising order");
  }
  const Shape scores{q.size(0), q.size(2), q.size(1), k.size(1)};
  if (options.mask && (options.mask->dtype() != DType::boolean ||
                       broadcast_shapes("attention", options.mask->shape(), scores) != scores)) {
    refuse("attention: the mask must be booleans that broadcast to ", scores, ", not ",
           describe(*options.mask));
  }
  if (options.bias && (!is_float(options.bias->dtype()) ||
                       broadcast_shapes("attention", options.bias->shape(), scores) != scores)) {
    refuse("attention: the bias must be floats that broadcast to ", scores, ", not ",
           describe(*options.bias));
  }
  if (const auto& ids = options.documents;
      ids && (!is_integer(ids->dtype()) || ids->shape() != Shape{k.size(0), k.size(1)} ||
              q.size(1) > k.size(1))) {
    refuse("attention: documents must be integers of shape ", Shape{k.size(0), k.size(1)},
           ", for at most as many queries as keys; not ", describe(*ids), " for ", q.size(1));
  }
}

// f64 sums are ordinary ones, which blocks would change.
Variable attend(const Variable& q, const Variable& k, const Variable& v,
                const AttentionOptions& options) {
  AttentionInputs in{q.value(), k.value(), v.value(), options};
  std::vector inputs{q, k, v};
  if (const std::optional<Variable> sinks = std::exchange(in.options.sinks, {})) {
    in.sinks = reshape(cast(sinks->value(), wide_dtype(q.dtype())), {in.q.size(1), 1, 1});
    inputs.push_back(*sinks);
  }
  const bool is_long = (options.query_places.empty() ? in.q : in.k).size(2) > long_queries &&
                       in.q.dtype() != DType::f64 && in.q.numel() > 0 && in.v.numel() > 0;
  const Attended result = is_long ? attend_in_blocks(in, queries_in_a_block) : attend_at_once(in);
  return record(
      OpKind::local, "attention", transpose(result.output, 1, 2), inputs,
      [backward = result.backward](const Tensor& dy) { return backward(transpose(dy, 1, 2)); });
}

}  // namespace

Variable attention(const Variable& q, const Variable& k, const Variable& v,
                   const AttentionOptions& options) {
  check_shapes(q.value(), k.value(), v.value(), options);
  const std::int64_t heads = q.shape()[2];
  // Repeating a head is a view, so its gradient stays one sum over all the queries that share it.
  const auto by_head = [&](const Variable& x) {
    const std::int64_t own = x.shape()[2];
    return transpose(
        own == heads
            ? x
            : take(x, 2, arange(heads) * static_cast<double>(own) / static_cast<double>(heads)),
        1, 2);
  };
  const Variable queries = by_head(q);
  const Variable keys = by_head(k);
  return indexed(indexing_of(options.dropout), attend(queries, keys, by_head(v), options));
}

}  // namespace goldshard
