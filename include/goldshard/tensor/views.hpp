#pragma once

#include <cstdint>
#include <vector>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

// Ops that move elements and change no bit. They share memory with their input where they can.
namespace goldshard {

/// One size may be -1, to be inferred.
[[nodiscard]] Tensor reshape(const Tensor& x, Shape shape);
/// Swaps two axes, by default the last two.
[[nodiscard]] Tensor transpose(const Tensor& x, int axis_a = -2, int axis_b = -1);
/// Repeats axes of size one, and adds leading axes, as NumPy does.
[[nodiscard]] Tensor broadcast_to(const Tensor& x, const Shape& shape);
/// Adds an axis of size one, which becomes axis number `axis`.
[[nodiscard]] Tensor unsqueeze(const Tensor& x, int axis);

[[nodiscard]] Tensor slice(const Tensor& x, int axis, Range range);
/// The part of a global tensor that `part` describes.
[[nodiscard]] Tensor slice(const Tensor& global, const Slice& part);
/// Pieces of the given sizes, which must add up to the size of `axis`.
[[nodiscard]] std::vector<Tensor> split(const Tensor& x, int axis,
                                        const std::vector<std::int64_t>& sizes);
/// Looks up integer `indices` along `axis`, whose place their shape takes.
[[nodiscard]] Tensor take(const Tensor& x, int axis, const Tensor& indices);

[[nodiscard]] Tensor concatenate(const std::vector<Tensor>& parts, int axis);
/// Joins tensors of one shape along a new axis.
[[nodiscard]] Tensor stack(const std::vector<Tensor>& parts, int axis = 0);

/// A local tensor and its place in a global one.
struct Shard {
  Tensor value;
  Slice slice;
};

/// The global tensor. Throws InputError if no shard holds an element, or two hold different bits.
[[nodiscard]] Tensor assemble(const std::vector<Shard>& shards);

/// A copy that has memory of its own, so that a small view does not keep a large tensor alive.
[[nodiscard]] Tensor clone(const Tensor& x);

}  // namespace goldshard
