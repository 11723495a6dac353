#include <cmath>

#include <goldshard/nn/attention.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "autodiff/record.hpp"
#include "core/elementary.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// (a, b) becomes (a·cos - b·sin, b·cos + a·sin), given `sines` as (-sin, sin).
Sum turn(const Tensor& x, const Tensor& cosines, const Tensor& sines) {
  const auto halves = split(x, 3, {x.size(3) / 2, x.size(3) / 2});
  return Sum::product(x, cosines) + Sum::product(concatenate({halves[1], halves[0]}, 3), sines);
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
  if (x.value().ndim() != 4 || frequencies.ndim() != 1 || x.shape()[3] != 2 * frequencies.numel()) {
    refuse("rotary: needs x [B, T, H, D] and D/2 frequencies, not ", describe(x.value()), " and ",
           describe(frequencies));
  }
  const std::int64_t length = x.shape()[1];
  const std::int64_t first = options.first_position;
  const Tensor positions = arange({first, first + length}, DType::f32);
  const Tensor angles = reshape(positions, {length, 1, 1}) * cast(frequencies, DType::f32);
  const Tensor c = cos(angles);
  const Tensor s = sin(angles);
  const Tensor cosines = concatenate({c, c}, 2);  // [T, 1, D]
  const Tensor sines = concatenate({-s, s}, 2);
  return record(OpKind::local, "rotary", turn(x.value(), cosines, sines).round(x.dtype()), {x},
                [=](const Tensor& dy) { return Gradients{turn(dy, cosines, -sines)}; });
}

}  // namespace goldshard
