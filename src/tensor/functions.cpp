#include <cmath>

#include <goldshard/tensor/elementwise.hpp>

#include "core/elementary.hpp"
#include "core/rounding.hpp"
#include "tensor/map.hpp"
#include "tensor/widening.hpp"

namespace goldshard {
namespace {

// f64 is only there for gradient checks, so the platform's `in_f64` is good enough for it.
Tensor apply(std::string_view op, const Tensor& x, Elementary function, double (*in_f64)(double)) {
  require_float(op, x);
  if (is_fp8(x.dtype()))
    refuse(op, ": cannot round to ", x.dtype(), "; cast to a wider type first");
  if (x.dtype() == DType::f64) {
    return map<double>(x, DType::f64, [=](double value) { return canonical(in_f64(value)); });
  }
  const Reader reader(x);
  return generate(x.shape(), x.dtype(), [&](Range range, void* out) {
    Chunk<float> scratch;
    evaluate(function, reader.read(range, scratch), out, x.dtype(), range.size());
  });
}

}  // namespace

Tensor exp(const Tensor& x) {
  return apply("exp", x, Elementary::exp, std::exp);
}
Tensor log(const Tensor& x) {
  return apply("log", x, Elementary::log, std::log);
}
Tensor tanh(const Tensor& x) {
  return apply("tanh", x, Elementary::tanh, std::tanh);
}
Tensor erf(const Tensor& x) {
  return apply("erf", x, Elementary::erf, std::erf);
}
Tensor sin(const Tensor& x) {
  return apply("sin", x, Elementary::sin, std::sin);
}
Tensor cos(const Tensor& x) {
  return apply("cos", x, Elementary::cos, std::cos);
}

Tensor sqrt(const Tensor& x) {
  require_float("sqrt", x);
  const auto root = [](auto value) { return canonical(std::sqrt(value)); };
  return x.dtype() == DType::f64 ? map<double>(x, x.dtype(), root) : map<float>(x, x.dtype(), root);
}

Tensor sigmoid(const Tensor& x) {
  return cast(1 / (1 + exp(-widened("sigmoid", x))), x.dtype());
}

}  // namespace goldshard
