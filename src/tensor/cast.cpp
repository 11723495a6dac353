#include <algorithm>
#include <cmath>

#include <goldshard/tensor/tensor.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "tensor/map.hpp"

namespace goldshard {
namespace {

// A 64-bit integer may not fit a double, and rounding it twice could go wrong. So what lies below
// the bits that any narrower float keeps is reduced to a single bit.
template <class Integer>
double with_sticky_bit(Integer x) {
  constexpr Integer low = 0xfff;
  const auto nearest = static_cast<double>(x);
  if (std::abs(nearest) < 0x1p53 || (x & low) == 0) return nearest;
  return static_cast<double>((x & ~low) | 0x800);
}

Tensor integer_to_float(const Tensor& x, DType dtype) {
  const auto convert = [&]<class Integer>(Integer) {
    return map<Integer>(x, dtype, [=](Integer value) {
      return dtype == DType::f64 ? static_cast<double>(value) : with_sticky_bit(value);
    });
  };
  return x.dtype() == DType::u64 ? convert(std::uint64_t{}) : convert(std::int64_t{});
}

Tensor float_to_integer(const Tensor& x, DType dtype) {
  if (dtype == DType::boolean)
    return map<double>(x, dtype, [](double value) { return value != 0; });
  const bool has_sign =
      dtype == DType::i8 || dtype == DType::i16 || dtype == DType::i32 || dtype == DType::i64;
  const double limit = std::ldexp(1.0, static_cast<int>(8 * size_of(dtype)) - (has_sign ? 1 : 0));
  return map<double>(x, dtype, [=](double value) {
    const double whole = std::trunc(value);
    if (!(whole >= (has_sign ? -limit : 0) && whole < limit)) {
      refuse("cast: ", value, " does not fit ", dtype);
    }
    return whole < 0 ? static_cast<std::uint64_t>(static_cast<std::int64_t>(whole))
                     : static_cast<std::uint64_t>(whole);
  });
}

template <class T>
Tensor through(const Tensor& x, DType dtype) {
  const Reader reader(x);
  return generate(x.shape(), dtype, [&](Range range, void* out) {
    Chunk<T> scratch;
    store(reader.read(range, scratch), out, dtype, range.size());
  });
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (is_opaque(x.dtype()) || is_opaque(dtype)) {
    refuse("cast: cannot turn ", describe(x), " into ", dtype,
           "; codes of block formats have no casts");
  }
  if (is_float(x.dtype()) != is_float(dtype)) {
    return is_float(dtype) ? integer_to_float(x, dtype) : float_to_integer(x, dtype);
  }
  return visit_computed(x.dtype(), [&]<class T>(T) { return through<T>(x, dtype); });
}

Tensor saturating_cast(const Tensor& x, DType dtype) {
  if (!is_float(dtype)) refuse("cast: only a float type can saturate, not ", dtype);
  const double limit = largest_finite(dtype);
  // Only a 64-bit integer could be rounded twice on this way, and only where nothing overflows.
  if (!is_float(x.dtype()) && limit > 0x1p64) return cast(x, dtype);
  const auto clamped = [&]<class T>(const Tensor& floats, T most) {
    return map<T>(floats, dtype,
                  [=](T value) { return canonical(std::clamp(value, -most, most)); });
  };
  if (is_float(x.dtype()) && x.dtype() != DType::f64 && dtype != DType::f64)
    return clamped(x, static_cast<float>(limit));
  return clamped(is_float(x.dtype()) ? x : cast(x, DType::f64), limit);
}

}  // namespace goldshard
