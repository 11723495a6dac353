#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include <goldshard/tensor/tensor.hpp>

#include "core/memory.hpp"

// Raw access to a tensor's memory, for kernels.
namespace goldshard {

using detail::Strided;

/// What a `Tensor` points to.
struct detail::Strided {
  std::shared_ptr<const std::byte> data;  // The first element.
  DType dtype;
  Shape shape;
  Shape strides;  // In elements; 0 on a broadcast axis.

  [[nodiscard]] static const Strided& of(const Tensor& x) { return *x.strided_; }
  [[nodiscard]] Tensor into_tensor() &&;
  [[nodiscard]] bool is_contiguous() const;
};

/// `x` itself if its elements lie in row-major order without gaps, and otherwise such a copy.
[[nodiscard]] Tensor contiguous(const Tensor& x);

/// The same tensor, but its memory no longer counts on a meter once only such copies are left.
[[nodiscard]] Tensor unmetered(const Tensor& x);

/// Whether its columns lie in memory as rows usually do, so that its transpose is quicker to read.
[[nodiscard]] inline bool is_transposed(const Tensor& x) {
  const Shape& strides = Strided::of(x).strides;
  return x.ndim() >= 2 && strides.back() > 1 && strides[strides.size() - 2] == 1;
}

/// The first element. `x` must outlive the pointer, so temporaries are refused.
template <class T>
[[nodiscard]] const T* data_of(const Tensor& x) {
  return reinterpret_cast<const T*>(Strided::of(x).data.get());
}
template <class T>
const T* data_of(Tensor&& x) = delete;

/// A tensor that is being made: fill `data`, then hand out `tensor`.
template <class T>
struct Fresh {
  Tensor tensor;
  T* data;
};

[[nodiscard]] Tensor uninitialized(Shape shape, DType dtype);

template <class T>
[[nodiscard]] Fresh<T> allocate(Shape shape, DType dtype) {
  Fresh<T> fresh{uninitialized(std::move(shape), dtype), nullptr};
  fresh.data = const_cast<T*>(data_of<T>(fresh.tensor));
  return fresh;
}

template <class T>
[[nodiscard]] Fresh<T> allocate(Shape shape) {
  return allocate<T>(std::move(shape), dtype_of<T>());
}

}  // namespace goldshard
