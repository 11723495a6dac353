#include <numbers>

#include <goldshard/nn/functions.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/pointwise.hpp"
#include "autodiff/record.hpp"
#include "core/text.hpp"
#include "nn/softmax.hpp"

namespace goldshard {
namespace {

constexpr double sqrt_half = std::numbers::sqrt2 / 2;
constexpr double sqrt_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double cubic = 0.044715;

}  // namespace

Variable relu(const Variable& x) {
  return record(
      OpKind::local, "relu", maximum(x.value(), 0), {x},
      [x = x.value()](const Tensor& dy) { return Gradients{Sum(select(greater(x, 0), dy, 0))}; });
}

Variable silu(const Variable& x) {
  const Tensor wide = widened("silu", x.value());
  const Tensor s = sigmoid(wide);
  return pointwise("silu", x, wide * s, [s](const Tensor& v) { return s * (1 + v * (1 - s)); });
}

Variable gelu(const Variable& x) {
  const Tensor wide = widened("gelu", x.value());
  const Tensor cdf = 0.5 * (1 + erf(wide * sqrt_half));
  return pointwise("gelu", x, wide * cdf, [cdf](const Tensor& v) {
    return cdf + v * (sqrt_two_over_pi / 2 * exp(-0.5 * (v * v)));
  });
}

Variable gelu_tanh(const Variable& x) {
  const Tensor wide = widened("gelu_tanh", x.value());
  const Tensor t = tanh(sqrt_two_over_pi * (wide + cubic * (wide * wide * wide)));
  return pointwise("gelu_tanh", x, 0.5 * wide * (1 + t), [t](const Tensor& v) {
    const Tensor inner_slope = sqrt_two_over_pi * (1 + 3 * cubic * (v * v));
    return 0.5 * ((1 + t) + v * (1 - t * t) * inner_slope);
  });
}

Variable softplus(const Variable& x) {
  const Tensor wide = widened("softplus", x.value());
  const Tensor e = exp(-abs(wide));
  const Tensor u = 1 + e;
  // The last term restores what u lost of e.
  const Tensor y = maximum(wide, 0) + (log(u) + (e - (u - 1)) / u);
  return pointwise("softplus", x, y, [](const Tensor& v) { return sigmoid(v); });
}

Variable clamped_swiglu(const Variable& gate, const Variable& up, const GateClamp& clamp) {
  constexpr const char* name = "clamped_swiglu";
  if (gate.shape() != up.shape() || gate.dtype() != up.dtype() || !(clamp.limit > 0)) {
    refuse(name, ": needs a gate and an up of one shape and dtype, and a limit above 0, not ",
           describe(gate.value()), ", ", describe(up.value()), " and ", clamp.limit);
  }
  const Tensor g = minimum(widened(name, gate.value()), clamp.limit);
  const Tensor u = maximum(minimum(widened(name, up.value()), clamp.limit), -clamp.limit) + 1;
  const Tensor s = sigmoid(clamp.alpha * g);
  const auto derivative = [=, a = gate.value(), b = up.value()](const Tensor& dy) {
    const Tensor by_gate = u * (s * (1 + clamp.alpha * g * (1 - s)));
    return Gradients{
        Sum::product(dy, select(greater(widened(name, a), clamp.limit), 0, by_gate)),
        Sum::product(dy, select(greater(abs(widened(name, b)), clamp.limit), 0, g * s))};
  };
  return record(OpKind::local, name, cast(u * (g * s), gate.dtype()), {gate, up}, derivative);
}

Variable softcap(const Variable& x, double cap) {
  require_cap("softcap", cap);
  const Tensor t = tanh(widened("softcap", x.value()) / cap);
  return pointwise("softcap", x, cap * t, [t](const Tensor&) { return 1 - t * t; });
}

Variable softmax(const Variable& x) {
  const Tensor z = widened("softmax", x.value());
  const Tensor e = exp(z - unsqueeze(max(z, -1), -1));
  const Tensor p = e / unsqueeze(sum(e, -1), -1);
  return record(OpKind::local, "softmax", cast(p, x.dtype()), {x}, [p](const Tensor& dy) {
    const Tensor dp = widened("softmax", dy);
    return Gradients{Sum::product(p, dp - centre_of(p, dp))};
  });
}

Variable log_softmax(const Variable& x) {
  const Tensor wide = widened("log_softmax", x.value());
  const Tensor z = wide - unsqueeze(max(wide, -1), -1);
  const Tensor e = exp(z);
  const Tensor total = unsqueeze(sum(e, -1), -1);
  return record(OpKind::local, "log_softmax", cast(z - log(total), x.dtype()), {x},
                [p = e / total](const Tensor& dy) {
                  const Tensor all = unsqueeze(sum(widened("log_softmax", dy), -1), -1);
                  return Gradients{Sum(dy) + Sum::product(p, -all)};
                });
}

}  // namespace goldshard
