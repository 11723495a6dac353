#pragma once

#include <cstdint>
#include <functional>

#include <goldshard/nn/block_formats.hpp>
#include <goldshard/tensor/tensor.hpp>

// Steps of `block_quantize` that its judge and the sharded layers need too.
namespace goldshard {

inline constexpr double largest_e2m1 = 6;

/// The nearest value of e2m1, with saturation, as f32. It has no NaN, so that becomes 0.
[[nodiscard]] Tensor nearest_e2m1(const Tensor& x);

/// The largest magnitude in each block of `length` along an axis of f32 `x`. NaN wins.
[[nodiscard]] Tensor block_maxima(const Tensor& x, std::int64_t length, int axis = -1);

/// Each index of `axis` `length` times in a row, up to a size of `size`.
[[nodiscard]] Tensor per_element(const Tensor& of_blocks, std::int64_t length, std::int64_t size,
                                 int axis = -1);

/// `block_quantize` for f32 elements whose blocks have these `maxima`. `spread` gives each element
/// its block's entry. Codes of e2m1 come as f32, not packed.
[[nodiscard]] BlockQuantized quantize_blocks(const Tensor& x, BlockFormat format,
                                             const BlockOptions& options, const Tensor& maxima,
                                             const std::function<Tensor(const Tensor&)>& spread);

/// The decoded values, rounded to f32. Where `options.amax` is not finite they are NaN: fp8 would
/// saturate, and hide an overflow from the loss scale.
[[nodiscard]] Tensor training_values(const BlockQuantized& x, const BlockOptions& options);

/// Indices 2i and 2i + 1 of the last axis change places.
[[nodiscard]] Tensor with_pairs_swapped(const Tensor& x);

/// The same bytes as another dtype of that size.
[[nodiscard]] inline Tensor viewed_as(const Tensor& x, DType dtype) {
  return Tensor::from_buffer(x.shape(), dtype, x.buffer());
}

}  // namespace goldshard
