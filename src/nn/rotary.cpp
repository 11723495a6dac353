#include <cmath>

#include <goldshard/nn/attention.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/elementary.hpp"
#include "core/indexing.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// The first and the second features of all pairs, each in its place.
Tensor paired(const Tensor& first, const Tensor& second, RotaryPairs pairs) {
  if (pairs == RotaryPairs::halves) return concatenate({first, second}, 3);
  return reshape(stack({first, second}, 4), with_size(first.shape(), 3, 2 * first.size(3)));
}

// In the place of each feature, the other one of its pair.
Tensor partners(const Tensor& x, RotaryPairs pairs) {
  const std::int64_t half = x.size(3) / 2;
  if (pairs == RotaryPairs::halves)
    return concatenate({slice(x, 3, {half, 2 * half}), slice(x, 3, {0, half})}, 3);
  return paired(take(x, 3, 2 * arange(half) + 1), take(x, 3, 2 * arange(half)), pairs);
}

// (a, b) becomes (a·cos - b·sin, b·cos + a·sin), given `sines` as (-sin, sin). Features for which
// there is no angle stay.
Sum turn(const Tensor& x, const Tensor& cosines, const Tensor& sines, RotaryPairs pairs) {
  const std::int64_t rotated = cosines.size(3);
  const auto parts = split(x, 3, {rotated, x.size(3) - rotated});
  Sum y = Sum::product(parts[0], cosines) + Sum::product(partners(parts[0], pairs), sines);
  if (rotated == x.size(3)) return y;
  return y.pad(3, 0, x.size(3)) + Sum(parts[1]).pad(3, rotated, x.size(3));
}

// f32 [B or 1, T, 1, 1]
Tensor positions_of(const Shape& x, const RotaryOptions& options) {
  const Tensor given = options.positions.value_or(unsqueeze(arange(x[1]), 0));
  if (!is_integer(given.dtype()) ||
      (given.shape() != Shape{1, x[1]} && given.shape() != Shape{x[0], x[1]})) {
    refuse("rotary: x is ", x, ", so positions must be integers [B, T] or [1, T], not ",
           describe(given));
  }
  const Tensor first = Tensor::from_vector({}, std::vector{options.first_position});
  return reshape(cast(cast(given, DType::i64) + first, DType::f32), {given.size(0), x[1], 1, 1});
}

}  // namespace

Tensor rotary_frequencies(std::int64_t head_dim, double theta) {
  if (head_dim < 2 || head_dim % 2 != 0 || !(theta > 0) || !std::isfinite(theta)) {
    refuse("rotary_frequencies: needs an even head_dim and a positive theta, not ", head_dim,
           " and ", theta);
  }
  const Tensor exponents = 2 * arange(head_dim / 2, DType::f32) / static_cast<double>(head_dim);
  std::vector<double> periods = exponents.to_vector();
  for (double& period : periods) period = portable_pow(theta, period);
  return 1 / Tensor({head_dim / 2}, periods);
}

Variable rotary(const Variable& x, const Tensor& frequencies, const RotaryOptions& options) {
  require_float("rotary", x.value());
  const std::int64_t rotated = 2 * frequencies.numel();
  if (x.value().ndim() != 4 || frequencies.ndim() != 1 ||
      (options.partial ? x.shape()[3] < rotated : x.shape()[3] != rotated)) {
    refuse("rotary: needs x [B, T, H, D] and ", options.partial ? "at most " : "",
           "D/2 frequencies, not ", describe(x.value()), " and ", describe(frequencies));
  }
  const Tensor angles = positions_of(x.shape(), options) * cast(frequencies, DType::f32);
  const Tensor c = cos(angles) * options.scale;
  const Tensor s = sin(angles) * options.scale;
  const RotaryPairs pairs = options.pairs;
  const Tensor cosines = paired(c, c, pairs);  // [B or 1, T, 1, rotated]
  const Tensor sines = paired(-s, s, pairs);
  Indexing indexing;
  if (!options.positions) indexing.first_position = options.first_position;
  return indexed(
      indexing,
      record(OpKind::local, "rotary", turn(x.value(), cosines, sines, pairs).round(x.dtype()), {x},
             [=](const Tensor& dy) { return Gradients{turn(dy, cosines, -sines, pairs)}; }));
}

}  // namespace goldshard
