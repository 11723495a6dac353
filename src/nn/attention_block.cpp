#include "nn/attention_block.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/rounding.hpp"
#include "nn/softmax.hpp"
#include "tensor/map.hpp"
#include "tensor/strided.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// Of x [B, H, T or S, ...]: the part's samples and heads, and its queries (axis 2) or keys (3).
Tensor rows_in(const Tensor& x, const Slice& part, int axis) {
  return slice(slice(slice(x, 0, part.ranges(0)[0]), 1, part.ranges(1)[0]), 2,
               part.ranges(axis)[0]);
}

// Of something that broadcasts to the scores, and stays as small.
Tensor part_of(Tensor x, const Slice& part) {
  for (int axis = -x.ndim(); axis < 0; ++axis) {
    if (x.size(axis) != 1) x = slice(x, axis, part.ranges(4 + axis)[0]);
  }
  return x;
}

DropoutOptions dropout_in(DropoutOptions options, const Slice& part) {
  if (options.probability == 0) return options;
  Slice place = options.slice.value_or(Slice(part.global_shape()));
  if (place.local_shape() != part.global_shape()) {
    refuse("dropout: a tensor of shape ", part.global_shape(), " is not the slice ",
           to_string(place));
  }
  for (int axis = 0; axis < 4; ++axis) place = place.narrow(axis, part.ranges(axis)[0]);
  options.slice = place;
  return options;
}

// Where `visible`, `step(T)` of the elements of `operands`, which are of a wide dtype T and
// broadcast to the first. Elsewhere `hidden`.
template <class Step, class... Others>
Tensor where_visible(const Tensor& visible, double hidden, Step step, const Tensor& first,
                     const Others&... others) {
  const auto as = [&]<class T>(T otherwise) {
    const auto each = [=](std::uint8_t is_seen, T x, std::conditional_t<true, T, Others>... more) {
      const T value = canonical(step(x, more...));
      return is_seen != 0 ? value : otherwise;
    };
    return map_all<std::uint8_t, T, std::conditional_t<true, T, Others>...>(
        first.shape(), first.dtype(), each, visible, first, others...);
  };
  return first.dtype() == DType::f64 ? as(hidden) : as(static_cast<float>(hidden));
}

// For an `a` that is 0 where it is not visible. Times a finite number, that is as good as no term.
Sum visible_product(const Tensor& a, const Tensor& b, const Tensor& visible, bool is_known_finite) {
  return is_known_finite || all(is_finite(b)) ? Sum::matmul(a, b)
                                              : Sum::masked_matmul(a, b, visible);
}

}  // namespace

std::vector<Range> AttentionInputs::places() const {
  if (!options.query_places.empty()) return options.query_places;
  return {{k.size(2) - q.size(2), k.size(2)}};
}

Range AttentionInputs::keys_of(std::int64_t query) const {
  if (!options.causal) return {0, k.size(2)};
  std::int64_t end = k.size(2) - q.size(2) + query + 1;
  for (const Range range : options.query_places) {
    if (query >= 0) end = range.begin + query + 1;
    query -= range.size();
  }
  return {end - std::min(options.window.value_or(end), end), end};
}

Tensor AttentionInputs::visible(const Slice& part) const {
  const Range queries = part.ranges(2)[0];
  const Range keys = part.ranges(3)[0];
  const Fresh<bool> band = allocate<bool>({queries.size(), keys.size()});
  std::fill_n(band.data, band.tensor.numel(), false);
  for (std::int64_t i = 0; i < queries.size(); ++i) {
    const auto at = [&](std::int64_t key) {
      return band.data + i * keys.size() + (std::clamp(key, keys.begin, keys.end) - keys.begin);
    };
    const Range seen = keys_of(queries.begin + i);
    std::fill(at(seen.begin), at(seen.end), true);
  }
  Tensor seen = band.tensor;
  if (options.documents) {
    const Tensor all = reshape(*options.documents, {options.documents->size(0), 1, 1, k.size(2)});
    const Tensor own = transpose(slice(all, Slice(all.shape()).with(3, places())));
    seen = logical_and(seen, equal(part_of(own, part), part_of(all, part)));
  }
  if (options.bias) seen = logical_and(seen, not_equal(part_of(*options.bias, part), -HUGE_VAL));
  return options.mask ? logical_and(seen, part_of(*options.mask, part)) : seen;
}

AttentionBlock::AttentionBlock(const AttentionInputs& in, const Slice& part, const Rows* rows)
    : part_(part),
      q_(of_queries(in.q)),
      k_(rows_in(in.k, part, 3)),
      v_(rows_in(in.v, part, 3)),
      is_finite_(in.is_finite),
      scale_(in.options.scale.value_or(1 / std::sqrt(static_cast<double>(in.q.size(3))))),
      visible_(in.visible(part)),
      drop_(part.local_shape(), dropout_in(in.options.dropout, part)) {
  const AttentionOptions& options = in.options;
  const DType wide = wide_dtype(q_.dtype());
  Tensor z = Sum::matmul(q_, transpose(k_)).round(wide);
  double factor = scale_;  // Is applied as late as can be, to save a pass.
  if (options.softcap || options.bias) z = z * std::exchange(factor, 1);
  if (options.softcap) {
    tanh_ = tanh(z / *options.softcap);
    z = *options.softcap * *tanh_;
  }
  if (options.bias) z = z + cast(part_of(*options.bias, part), wide);
  const auto scaled = [factor]<class T>(T x) { return x * static_cast<T>(factor); };
  if (rows != nullptr) {
    rows_ = {of_queries(rows->top), of_queries(rows->total)};
    z = exp(where_visible(
        visible_, -HUGE_VAL, [=](auto x, auto top) { return scaled(x) - top; }, z, rows_.top));
  } else {
    z = where_visible(visible_, -HUGE_VAL, scaled, z);
    rows_.top = unsqueeze(max(z, -1), -1);
    if (in.sinks) rows_.top = maximum(rows_.top, part_of(*in.sinks, part));
    z = exp(z - rows_.top);
    Sum total = Sum::over(z, {-1}).reshape(rows_.top.shape());
    if (in.sinks) total += Sum(exp(part_of(*in.sinks, part) - rows_.top));
    rows_.total = total.round(wide);
  }
  p_ = where_visible(visible_, 0, std::divides(), z, rows_.total);
}

Tensor AttentionBlock::of_queries(const Tensor& x) const {
  return rows_in(x, part_, 2);
}

Tensor AttentionBlock::output() const {
  return visible_product(drop_(p_), v_, visible_, is_finite_).round(q_.dtype());
}

AttentionBlock::Backward AttentionBlock::backward(const Tensor& output_gradient,
                                                  const Tensor* centres) const {
  const Tensor dy = of_queries(output_gradient);
  const Tensor dp = drop_(where_visible(visible_, 0, std::identity(),
                                        Sum::matmul(dy, transpose(v_)).round(p_.dtype())));
  const Tensor centre = centres != nullptr ? of_queries(*centres) : centre_of(p_, dp);
  const auto slope = [scale = scale_]<class T>(T p, T of_p, T middle, T t = 0) {
    return p * (of_p - middle) * (1 - t * t) * static_cast<T>(scale);
  };
  const Tensor ds = tanh_ ? where_visible(visible_, 0, slope, p_, dp, centre, *tanh_)
                          : where_visible(visible_, 0, slope, p_, dp, centre);
  return {visible_product(ds, k_, visible_, is_finite_),
          visible_product(transpose(ds), q_, transpose(visible_), is_finite_),
          visible_product(transpose(drop_(p_)), dy, transpose(visible_), is_finite_), centre};
}

// A sink is a key whose dp is 0.
Sum sinks_gradient(const Tensor& sinks, const AttentionBlock::Rows& rows, const Tensor& centres) {
  const Tensor shares = select(equal(sinks, -HUGE_VAL), 0, exp(sinks - rows.top) / rows.total);
  return Sum::product(shares, -centres, {0, 2, 3});
}

Attended attend_at_once(const AttentionInputs& in) {
  const AttentionBlock all(in, Slice(in.scores()));
  return {all.output(), [all, sinks = in.sinks](const Tensor& dy) {
            const auto [dq, dk, dv, centre] = all.backward(dy);
            std::vector gradients{dq, dk, dv};
            if (sinks) gradients.push_back(sinks_gradient(*sinks, all.rows(), centre));
            return gradients;
          }};
}

}  // namespace goldshard
