#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/parallel_for.hpp"
#include "core/vectorized.hpp"
#include "tensor/reader.hpp"
#include "tensor/strided.hpp"

// A judge keeps f32 tensors and computes in double, so that squares of tiny errors survive.
namespace goldshard::arrays {

[[nodiscard]] inline double square(double x) {
  return x * x;
}

[[nodiscard]] inline bool same(double a, double b) {
  return a == b || (std::isnan(a) && std::isnan(b));
}

/// The size of a sum of independent terms of these sizes.
template <class... Doubles>
[[nodiscard]] double in_quadrature(Doubles... sizes) {
  return std::sqrt((square(sizes) + ...));
}

[[nodiscard]] inline bool is_narrow(DType dtype) {
  return dtype == DType::f16 || dtype == DType::bf16;
}
[[nodiscard]] bool has_nan(const Tensor& x);
/// Whether `dtype` has 16 bits, and holds all of the f32 `values`.
[[nodiscard]] bool fits_in(const Tensor& values, DType dtype);

/// As contiguous f32, broadcast to `shape`.
[[nodiscard]] Tensor floats(const Tensor& x, const Shape& shape);

template <class F, class... Floats>
void fill(F f, std::int64_t count, float* out, const Floats*... in) {
  for_each_index({0, count}, [=](std::int64_t i) {
    out[i] = static_cast<float>(f(static_cast<double>(in[i])...));
  });
}

/// `f` of each element of `first` and those of `rest`, which are broadcast to its shape.
template <class F, class... Tensors>
[[nodiscard]] Tensor pointwise(F f, const Tensor& first, const Tensors&... rest) {
  const auto reader = [&](const Tensor& x) {
    return Reader(broadcast_to(is_float(x.dtype()) ? x : cast(x, DType::f32), first.shape()));
  };
  const std::array inputs{reader(first), reader(rest)...};
  const Fresh<float> out = allocate<float>(first.shape());
  [&]<std::size_t... n>(std::index_sequence<n...>) {
    parallel_for(first.numel(), elementwise_grain, [&](Range range) {
      std::array<Chunk<float>, sizeof...(n)> scratch;
      for_each_chunk(range, [&](Range chunk) {
        fill(f, chunk.size(), out.data + chunk.begin, inputs[n].read(chunk, scratch[n])...);
      });
    });
  }
  (std::make_index_sequence<1 + sizeof...(rest)>());
  return out.tensor;
}

[[nodiscard]] Tensor plus(const Tensor& a, const Tensor& b);
[[nodiscard]] Tensor times(const Tensor& a, const Tensor& b);
[[nodiscard]] Tensor times(const Tensor& a, double factor);
[[nodiscard]] Tensor hypot(const Tensor& a, const Tensor& b);

/// [..., N] as [rows, N].
[[nodiscard]] Tensor as_matrix(const Tensor& x);

/// Along the last axis, which stays, with size 1.
[[nodiscard]] Tensor row_rms(const Tensor& x);

[[nodiscard]] double norm(const Tensor& x);
/// The largest finite magnitude.
[[nodiscard]] double largest(const Tensor& x);

/// How large each element would be if it were not small by chance: the root mean square of its row
/// times that of its column, over that of the whole. In a vector, that of the whole.
[[nodiscard]] Tensor typical_size(const Tensor& x);

/// `x` with zeros outside `ranges` of `axis`.
[[nodiscard]] Tensor only(const Tensor& x, int axis, const std::vector<Range>& ranges);

/// Calls `visit(local, global)` with the row-major indices of each element of `part`.
template <class Visit>
void for_each_element(const Slice& part, Visit visit) {
  const Shape& global = part.global_shape();
  const Shape local = part.local_shape();
  if (global.empty()) return visit(std::int64_t{0}, std::int64_t{0});
  for (std::int64_t i = 0, count = numel(local); i < count;) {
    const Shape at = part.global_coordinates(i);
    std::int64_t row = 0;
    for (std::size_t axis = 0; axis + 1 < at.size(); ++axis)
      row = (row + at[axis]) * global[axis + 1];
    for (const Range range : part.ranges(static_cast<int>(at.size()) - 1)) {
      for (std::int64_t j = range.begin; j < range.end; ++j) visit(i++, row + j);
    }
  }
}

}  // namespace goldshard::arrays
