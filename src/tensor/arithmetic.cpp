#include <cmath>
#include <functional>

#include <goldshard/tensor/elementwise.hpp>

#include "core/rounding.hpp"
#include "tensor/extremes.hpp"
#include "tensor/map.hpp"
#include "tensor/operands.hpp"

namespace goldshard {
namespace {

template <class Function>
Tensor combine(std::string_view op, TensorOrNumber a, TensorOrNumber b, Function function) {
  const auto pair = aligned(op, a, b);
  const DType dtype = pair.first.dtype();
  return visit_computed(
      dtype, [&]<class T>(T) { return map<T>(pair.first, pair.second, dtype, function); });
}

// Floats get the canonical NaN. Integers are computed without a sign, so that they wrap.
template <class Op>
struct Wrapping {
  template <class T>
  T operator()(T a, T b) const {
    if constexpr (std::is_floating_point_v<T>) {
      return canonical(Op{}(a, b));
    } else {
      return static_cast<T>(Op{}(static_cast<std::uint64_t>(a), static_cast<std::uint64_t>(b)));
    }
  }
};

struct Divide {
  template <class T>
  T operator()(T a, T b) const {
    if constexpr (std::is_integral_v<T>) {
      if (b == 0) refuse("divide: integer division by zero");
      if (std::is_signed_v<T> && b == static_cast<T>(-1)) return Wrapping<std::minus<>>{}(T{0}, a);
    }
    return canonical(a / b);
  }
};

}  // namespace

Tensor detail::Operands::beside(TensorOrNumber x, TensorOrNumber other) {
  if (x.tensor_ != nullptr) return *x.tensor_;
  const DType dtype = other.tensor_ != nullptr ? other.tensor_->dtype() : DType::f32;
  if (!is_float(dtype) && x.number_ != std::trunc(x.number_)) {
    refuse("the number ", x.number_, " cannot stand beside ", describe(*other.tensor_),
           "; cast that to a float type");
  }
  return Tensor({}, {x.number_}, dtype);
}

Tensor operator+(TensorOrNumber a, TensorOrNumber b) {
  return combine("add", a, b, Wrapping<std::plus<>>{});
}
Tensor operator-(TensorOrNumber a, TensorOrNumber b) {
  return combine("subtract", a, b, Wrapping<std::minus<>>{});
}
Tensor operator*(TensorOrNumber a, TensorOrNumber b) {
  return combine("multiply", a, b, Wrapping<std::multiplies<>>{});
}
Tensor operator/(TensorOrNumber a, TensorOrNumber b) {
  return combine("divide", a, b, Divide{});
}
Tensor minimum(TensorOrNumber a, TensorOrNumber b) {
  return combine("minimum", a, b, Minimum{});
}
Tensor maximum(TensorOrNumber a, TensorOrNumber b) {
  return combine("maximum", a, b, Maximum{});
}

Tensor operator-(const Tensor& x) {
  return is_float(x.dtype()) ? -0.0 - x : 0.0 - x;
}

Tensor abs(const Tensor& x) {
  return visit_computed(x.dtype(), [&]<class T>(T) {
    return map<T>(x, x.dtype(), [](T value) {
      return value > 0 ? value : Wrapping<std::minus<>>{}(T{0}, value);
    });
  });
}

}  // namespace goldshard
