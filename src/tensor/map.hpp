#pragma once

#include <cstddef>
#include <functional>

#include "tensor/reader.hpp"

namespace goldshard {

/// Makes a tensor chunk by chunk, in parallel: `fill(range, out)` writes the elements in `range`.
[[nodiscard]] Tensor generate(const Shape& shape, DType dtype,
                              const std::function<void(Range, void*)>& fill);

/// The same for a `fill` that writes `T`s, which are then stored as `dtype`.
template <class T, class Fill>
[[nodiscard]] Tensor generate_as(const Shape& shape, DType dtype, Fill fill) {
  return generate(shape, dtype, [&](Range range, void* out) {
    if (dtype == dtype_of<T>()) return fill(range, static_cast<T*>(out));
    if constexpr (!std::is_same_v<T, bool>) {
      Chunk<T> computed;
      fill(range, computed.data());
      store(computed.data(), out, dtype, range.size());
    }
  });
}

/// `function` of each element of `x`, read as `T`.
template <class T, class Function>
[[nodiscard]] Tensor map(const Tensor& x, DType dtype, Function function) {
  using Result = decltype(function(T{}));
  const Reader reader(x);
  return generate_as<Result>(x.shape(), dtype, [&](Range range, Result* out) {
    Chunk<T> scratch;
    const T* in = reader.read(range, scratch);
    for (std::int64_t i = 0, count = range.size(); i < count; ++i) out[i] = function(in[i]);
  });
}

/// `function` of each pair of elements of two tensors of one shape.
template <class T, class Function>
[[nodiscard]] Tensor map(const Tensor& a, const Tensor& b, DType dtype, Function function) {
  using Result = decltype(function(T{}, T{}));
  const Reader reader_a(a);
  const Reader reader_b(b);
  return generate_as<Result>(a.shape(), dtype, [&](Range range, Result* out) {
    Chunk<T> scratch_a;
    Chunk<T> scratch_b;
    const T* x = reader_a.read(range, scratch_a);
    const T* y = reader_b.read(range, scratch_b);
    for (std::int64_t i = 0, count = range.size(); i < count; ++i) out[i] = function(x[i], y[i]);
  });
}

}  // namespace goldshard
