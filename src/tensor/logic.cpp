#include <cmath>
#include <functional>

#include <goldshard/tensor/elementwise.hpp>

#include "tensor/map.hpp"
#include "tensor/operands.hpp"

namespace goldshard {
namespace {

template <class Function>
Tensor compare(std::string_view op, TensorOrNumber a, TensorOrNumber b, Function function) {
  const auto pair = aligned(op, a, b);
  return visit_computed(pair.first.dtype(), [&]<class T>(T) {
    return map<T>(pair.first, pair.second, DType::boolean, function);
  });
}

const Tensor& condition_of(std::string_view op, const Tensor& x) {
  if (x.dtype() != DType::boolean) refuse(op, ": needs a boolean tensor, not ", describe(x));
  return x;
}

}  // namespace

Tensor equal(TensorOrNumber a, TensorOrNumber b) {
  return compare("equal", a, b, std::equal_to{});
}
Tensor not_equal(TensorOrNumber a, TensorOrNumber b) {
  return compare("not_equal", a, b, std::not_equal_to{});
}
Tensor less(TensorOrNumber a, TensorOrNumber b) {
  return compare("less", a, b, std::less{});
}
Tensor less_equal(TensorOrNumber a, TensorOrNumber b) {
  return compare("less_equal", a, b, std::less_equal{});
}
Tensor greater(TensorOrNumber a, TensorOrNumber b) {
  return less(b, a);
}
Tensor greater_equal(TensorOrNumber a, TensorOrNumber b) {
  return less_equal(b, a);
}

Tensor logical_and(const Tensor& a, const Tensor& b) {
  return minimum(condition_of("logical_and", a), b);
}

Tensor logical_or(const Tensor& a, const Tensor& b) {
  return maximum(condition_of("logical_or", a), b);
}

Tensor logical_not(const Tensor& x) {
  return equal(condition_of("logical_not", x), 0);
}

Tensor is_finite(const Tensor& x) {
  return visit_computed(x.dtype(), [&]<class T>(T) {
    return map<T>(x, DType::boolean, [](T value) { return std::isfinite(value); });
  });
}

Tensor select(const Tensor& condition, TensorOrNumber a, TensorOrNumber b) {
  const auto pair = aligned("select", a, b);
  const Shape shape = broadcast_shapes("select", condition.shape(), pair.first.shape());
  return visit_computed(pair.first.dtype(), [&]<class T>(T) {
    return map_all<std::uint8_t, T, T>(
        shape, pair.first.dtype(),
        [](std::uint8_t holds, T yes, T no) { return holds != 0 ? yes : no; },
        condition_of("select", condition), pair.first, pair.second);
  });
}

}  // namespace goldshard
