#include <cmath>
#include <numbers>

#include <goldshard/autodiff/ops.hpp>
#include <goldshard/tensor/elementwise.hpp>

#include "autodiff/broadcast.hpp"
#include "autodiff/pointwise.hpp"
#include "autodiff/record.hpp"
#include "core/elementary.hpp"
#include "tensor/map.hpp"

namespace goldshard {
namespace {

Variable beside(double number, const Variable& x) {
  return constant(full({}, number, x.dtype()));
}

// Of a widened tensor, with the special cases of C's pow.
Tensor raised(const Tensor& x, double exponent) {
  const bool is_integer = std::trunc(exponent) == exponent;
  const bool is_odd = is_integer && std::trunc(exponent / 2) != exponent / 2;
  const auto power = [=](double base) -> double {
    if (exponent == 0) return 1;
    if (std::isnan(base) || (base < 0 && std::isfinite(base) && !is_integer)) return NAN;
    const double size =
        std::isinf(base) ? portable_pow(0, -exponent) : portable_pow(std::abs(base), exponent);
    return is_odd ? std::copysign(size, base) : size;
  };
  return cast(map<double>(x, DType::f64, power), x.dtype());
}

// Records `y` as chosen from `a` and `b`. One that `loses` to the other gets no gradient.
Variable chosen(const char* name, const Variable& a, const Variable& b, const Tensor& y,
                Tensor (*loses)(TensorOrNumber, TensorOrNumber)) {
  return record(OpKind::local, name, y, {a, b},
                [loses, a = a.value(), b = b.value()](const Tensor& dy) {
                  const Tensor share = select(equal(a, b), 0.5, ones({}, wide_dtype(dy.dtype())));
                  return Gradients{sum_to(a.shape(), select(loses(a, b), 0, dy), share),
                                   sum_to(b.shape(), select(loses(b, a), 0, dy), share)};
                });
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

Variable rsqrt(const Variable& x) {
  const Tensor r = 1 / sqrt(widened("rsqrt", x.value()));
  return pointwise("rsqrt", x, r, [r](const Tensor&) { return -0.5 * (r * r * r); });
}

Variable pow(const Variable& x, double exponent) {
  if (!std::isfinite(exponent)) refuse("pow: the exponent must be finite, not ", exponent);
  return pointwise("pow", x, raised(widened("pow", x.value()), exponent), [=](const Tensor& t) {
    return exponent == 0 ? zeros(t.shape(), t.dtype()) : exponent * raised(t, exponent - 1);
  });
}

Variable abs(const Variable& x) {
  return pointwise("abs", x, abs(x.value()), [](const Tensor& t) {
    return cast(greater(t, 0), t.dtype()) - cast(less(t, 0), t.dtype());
  });
}

Variable clamp(const Variable& x, double low, double high) {
  if (!(low <= high)) refuse("clamp: needs low <= high, not ", low, " and ", high);
  const Tensor wide = widened("clamp", x.value());
  // Limits are rounded to the dtype of x, except those beyond e4m3, which would become NaN.
  const auto limit = [&](double number) {
    const double rounded = full({}, number, x.dtype()).item();
    return std::isnan(rounded) ? number : rounded;
  };
  low = limit(low);
  high = limit(high);
  return record(OpKind::local, "clamp", cast(minimum(maximum(wide, low), high), x.dtype()), {x},
                [=](const Tensor& dy) {
                  const Tensor passes = logical_and(greater(wide, low), less(wide, high));
                  return Gradients{Sum(select(passes, dy, 0))};
                });
}

Variable maximum(const Variable& a, const Variable& b) {
  return chosen("maximum", a, b, maximum(a.value(), b.value()), less);
}
Variable minimum(const Variable& a, const Variable& b) {
  return chosen("minimum", a, b, minimum(a.value(), b.value()), greater);
}
Variable maximum(const Variable& a, double b) {
  return maximum(a, beside(b, a));
}
Variable minimum(const Variable& a, double b) {
  return minimum(a, beside(b, a));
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
