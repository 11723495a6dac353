#include <goldshard/nn/attention.hpp>

#include <cmath>

#include <goldshard/autodiff/ops.hpp>

#include "autodiff/record.hpp"
#include "core/indexing.hpp"
#include "nn/dropper.hpp"
#include "nn/softmax.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

void check_shapes(const Tensor& q, const Tensor& k, const Tensor& v,
                  const AttentionOptions& options) {
  require_float("attention", q);
  const bool fit = q.ndim() == 4 && k.ndim() == 4 && v.shape() == k.shape() &&
                   k.dtype() == q.dtype() && v.dtype() == q.dtype() && k.size(0) == q.size(0) &&
                   k.size(3) == q.size(3) &&
                   (k.size(2) == q.size(2) || (k.size(2) > 0 && q.size(2) % k.size(2) == 0));
  if (!fit) {
    refuse(
        "attention: needs q [B, T, H, D] and k, v [B, S, KV, D] of one dtype, with KV dividing H; "
        "not ",
        describe(q), ", ", describe(k), " and ", describe(v));
  }
  if (options.causal && q.size(1) > k.size(1)) {
    refuse("attention: ", q.size(1), " causal queries need at least as many keys, not ", k.size(1));
  }
  if (options.window && (*options.window < 1 || !options.causal))
    refuse("attention: a window needs causal attention and a size from 1, not ", *options.window);
  if (options.softcap) require_cap("attention", *options.softcap);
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
}

// [..., T, S]
Tensor visible_keys(std::int64_t queries, std::int64_t keys, const AttentionOptions& options) {
  const Tensor own = unsqueeze(arange({keys - queries, keys}), 1);
  Tensor visible =
      options.causal ? less_equal(arange(keys), own) : ones({queries, keys}, DType::boolean);
  if (options.window && *options.window < keys)
    visible = logical_and(visible, less(own - arange(keys), static_cast<double>(*options.window)));
  if (options.bias) visible = logical_and(visible, not_equal(*options.bias, -HUGE_VAL));
  return options.mask ? logical_and(visible, *options.mask) : visible;
}

// q [B, H, T, D]; k and v [B, H, S, D]. The result is [B, T, H, D].
Variable attend(const Variable& query, const Variable& key, const Variable& value,
                const AttentionOptions& options) {
  const Tensor q = query.value();
  const Tensor k = key.value();
  const Tensor v = value.value();
  const DType wide = wide_dtype(q.dtype());
  const double scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(q.size(3))));
  const Tensor visible = visible_keys(q.size(2), k.size(2), options);

  Tensor scores = Sum::matmul(q, transpose(k)).round(wide) * scale;
  std::optional<Tensor> t;
  if (options.softcap) {
    t = tanh(scores / *options.softcap);
    scores = *options.softcap * *t;
  }
  if (options.bias) scores = scores + cast(*options.bias, wide);
  Tensor p = probabilities(select(visible, scores, -HUGE_VAL));
  if (options.mask || options.bias)
    p = select(visible, p, 0);  // A row without a key is NaN so far.
  const Dropper drop(p.shape(), options.dropout);
  const Tensor out = Sum::masked_matmul(drop(p), v, visible).round(q.dtype());

  return record(OpKind::local, "attention", transpose(out, 1, 2), {query, key, value},
                [=](const Tensor& gradient) {
                  const Tensor dy = transpose(gradient, 1, 2);
                  const Tensor dp =
                      drop(select(visible, Sum::matmul(dy, transpose(v)).round(wide), 0));
                  Tensor ds = p * centered_gradient(p, dp);
                  if (t) ds = ds * (1 - *t * *t);
                  ds = ds * scale;
                  return Gradients{Sum::masked_matmul(ds, k, visible),
                                   Sum::masked_matmul(transpose(ds), q, transpose(visible)),
                                   Sum::masked_matmul(transpose(drop(p)), dy, transpose(visible))};
                });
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
  return attend(queries, keys, by_head(v), options);
}

}  // namespace goldshard
