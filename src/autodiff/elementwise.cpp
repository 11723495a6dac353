#include <numbers>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/broadcast.hpp"
#include "autodiff/pointwise.hpp"
#include "autodiff/record.hpp"

namespace goldshard {
namespace {

Variable beside(double number, const Variable& x) {
  return constant(full({}, number, x.dtype()));
}

}  // namespace

Variable operator+(const Variable& a, const Variable& b) {
  return record(OpKind::addition, "add", a.value() + b.value(), {a, b},
                [a = a.shape(), b = b.shape()](const Tensor& dy) {
                  return Gradients{sum_to(a, dy), sum_to(b, dy)};
                });
}

Variable operator-(const Variable& a, const Variable& b) {
  return record(OpKind::addition, "subtract", a.value() - b.value(), {a, b},
                [a = a.shape(), b = b.shape()](const Tensor& dy) {
                  return Gradients{sum_to(a, dy), sum_to(b, -dy)};
                });
}

Variable operator*(const Variable& a, const Variable& b) {
  return record(OpKind::local, "multiply", a.value() * b.value(), {a, b},
                [a = a.value(), b = b.value()](const Tensor& dy) {
                  return Gradients{sum_to(a.shape(), dy, b), sum_to(b.shape(), dy, a)};
                });
}

Variable operator/(const Variable& a, const Variable& b) {
  return record(OpKind::local, "divide", a.value() / b.value(), {a, b},
                [a = a.value(), b = b.value()](const Tensor& dy) {
                  const Tensor divisor = widened("divide", b);
                  const Tensor da = widened("divide", dy) / divisor;
                  return Gradients{sum_to(a.shape(), da),
                                   sum_to(b.shape(), da, -(widened("divide", a) / divisor))};
                });
}

Variable operator+(const Variable& a, double b) {
  return a + beside(b, a);
}
Variable operator-(const Variable& a, double b) {
  return a - beside(b, a);
}
Variable operator*(const Variable& a, double b) {
  return a * beside(b, a);
}
Variable operator/(const Variable& a, double b) {
  return a / beside(b, a);
}
Variable operator+(double a, const Variable& b) {
  return beside(a, b) + b;
}
Variable operator-(double a, const Variable& b) {
  return beside(a, b) - b;
}
Variable operator*(double a, const Variable& b) {
  return beside(a, b) * b;
}
Variable operator/(double a, const Variable& b) {
  return beside(a, b) / b;
}
Variable operator-(const Variable& x) {
  return -0.0 - x;
}

Variable select(const Tensor& condition, const Variable& a, const Variable& b) {
  return record(
      OpKind::addition, "select", select(condition, a.value(), b.value()), {a, b},
      [condition, a = a.shape(), b = b.shape()](const Tensor& dy) {
        return Gradients{sum_to(a, select(condition, dy, 0)), sum_to(b, select(condition, 0, dy))};
      });
}

Variable cast(const Variable& x, DType dtype) {
  if (dtype == x.dtype()) return x;
  if (!is_float(dtype)) return constant(cast(x.value(), dtype));
  return record(
      OpKind::local, "cast", cast(x.value(), dtype), {x},
      [wide = wide_dtype(x.dtype())](const Tensor& dy) { return Gradients{Sum(cast(dy, wide))}; });
}

Variable sqrt(const Variable& x) {
  return pointwise("sqrt", x, sqrt(x.value()), [](const Tensor& t) { return 0.5 / sqrt(t); });
}

Variable exp(const Variable& x) {
  return pointwise("exp", x, exp(x.value()), [](const Tensor& t) { return exp(t); });
}

Variable log(const Variable& x) {
  return pointwise("log", x, log(x.value()), [](const Tensor& t) { return 1 / t; });
}

Variable tanh(const Variable& x) {
  return pointwise("tanh", x, tanh(x.value()), [](const Tensor& t) {
    const Tensor y = tanh(t);
    return 1 - y * y;
  });
}

Variable erf(const Variable& x) {
  return pointwise("erf", x, erf(x.value()),
                   [](const Tensor& t) { return 2 * std::numbers::inv_sqrtpi * exp(-(t * t)); });
}

Variable sin(const Variable& x) {
  return pointwise("sin", x, sin(x.value()), [](const Tensor& t) { return cos(t); });
}

Variable cos(const Variable& x) {
  return pointwise("cos", x, cos(x.value()), [](const Tensor& t) { return -sin(t); });
}

Variable sigmoid(const Variable& x) {
  const Tensor s = sigmoid(widened("sigmoid", x.value()));
  return pointwise("sigmoid", x, s, [s](const Tensor&) { return s * (1 - s); });
}

}  // namespace goldshard
