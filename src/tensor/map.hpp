#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <utility>

#include <goldshard/tensor/views.hpp>

#include "core/vectorized.hpp"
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

/// A chunk that has been read, with the memory that this may take.
template <class T>
struct ReadChunk {
  ReadChunk(const Reader& reader, Range range) : data(reader.read(range, scratch)) {}

  Chunk<T> scratch;
  const T* data;
};

/// `function` of the elements at each place of `operands`, which broadcast to `shape` and are read
/// as `T...`. It makes one pass, where a tensor op for each step would make several.
template <class... T, class Function, class... Tensors>
[[nodiscard]] Tensor map_all(const Shape& shape, DType dtype, Function function,
                             const Tensors&... operands) {
  using Result = decltype(function(T{}...));
  const std::array readers{
      Reader(operands.shape() == shape ? operands : broadcast_to(operands, shape))...};
  return generate_as<Result>(shape, dtype, [&](Range range, Result* out) {
    const auto run = [&](const T*... in) {
      const auto step = [=](std::int64_t i) { out[i] = function(in[i]...); };
      // Only f32 is worth compiling for each width of vector.
      if constexpr ((std::is_same_v<T, float> || ...)) {
        for_each_index({0, range.size()}, step);
      } else {
        for (std::int64_t i = 0, count = range.size(); i < count; ++i) step(i);
      }
    };
    [&]<std::size_t... n>(std::index_sequence<n...>) {
      run(ReadChunk<T>(readers[n], range).data...);
    }
    (std::index_sequence_for<T...>());
  });
}

/// `function` of each element of `x`, read as `T`.
template <class T, class Function>
[[nodiscard]] Tensor map(const Tensor& x, DType dtype, Function function) {
  return map_all<T>(x.shape(), dtype, function, x);
}

/// `function` of each pair of elements of two tensors of one shape.
template <class T, class Function>
[[nodiscard]] Tensor map(const Tensor& a, const Tensor& b, DType dtype, Function function) {
  return map_all<T, T>(a.shape(), dtype, function, a, b);
}

}  // namespace goldshard
