#pragma once

#include <cmath>
#include <cstdint>

#include <goldshard/core/dtype.hpp>

// The roundings that a correct kernel may make, for `op` and `compare` alike.
namespace goldshard::bounds {

/// Moves x by at most unit · |x| + floor.
struct Rounding {
  double unit;
  double floor = 0;

  bool operator==(const Rounding&) const = default;

  /// Of the error that `count` of them add to a value of this size. Each is uniform in its bounds.
  [[nodiscard]] double error_stddev(double size, double count = 1) const {
    return std::sqrt(count / 3) * (unit * std::abs(size) + floor);
  }
};

/// GPUs may flush subnormals to zero.
inline constexpr double smallest_normal = 0x1p-126;

/// One f32 operation: two units in the last place, as GPUs' division, rsqrt and exp need.
inline constexpr Rounding operation{0x1p-22, smallest_normal};
/// Kernels often compute tanh and erf as 1 minus something, so their error is relative to 1.
inline constexpr Rounding near_one{0, 2 * operation.unit};
/// One step of an f32 sum. Tensor cores cut their sums short instead of rounding them.
inline constexpr Rounding accumulation{0x1p-23};
/// They also cut each product short, two bits below the running sum's last. Where the terms share a
/// sign these losses add up, and the running sum is on average half of the result.
inline constexpr Rounding product_truncation{0x1p-26, smallest_normal};
/// They drop all but 11 bits of an f32 operand if TF32 is switched on.
inline constexpr Rounding cut_to_tf32{0x1p-10, smallest_normal};
/// What an f32 kernel may lose of each term by another algorithm than its reference's, such as a
/// scan in chunks. It is a sixteenth of one rounding to f16 or TF32, so that those still fail.
inline constexpr Rounding other_algorithm{0x1p-15};

/// Writing a value to memory. f16's floor is that of a run without a loss scale.
[[nodiscard]] inline Rounding storing(DType dtype) {
  if (dtype == DType::bf16) return {0x1p-8, smallest_normal};
  if (dtype == DType::f16) return {0x1p-11, 0x1p-25};
  if (dtype == DType::f8e4m3) return {0x1p-4, 0x1p-10};
  if (dtype == DType::f8e5m2) return {0x1p-3, 0x1p-17};
  return {dtype == DType::f64 ? 0x1p-53 : 0x1p-24, smallest_normal};
}

/// An operation together with storing its result: the coarser of the two.
[[nodiscard]] inline Rounding computing_in(DType dtype) {
  return storing(dtype).unit > operation.unit ? storing(dtype) : operation;
}

/// How many roundings all elements of a module's result may share, such as those of its constants.
/// `compare` needs this where no op's formula says more.
inline constexpr double shared_roundings = 2;

/// How many tokens may be added to the gradient of a bias or a gain one by one in the run's dtype,
/// as PyTorch's layer norm and XLA do on the CPU. The limit keeps a long batch from excusing
/// everything. Only `compare` grants this: a kernel that `op` judges must accumulate in f32.
inline constexpr std::int64_t narrow_vector_gradient_tokens = 512;
/// The same for an embedding's gradient, counted for each row. It comes to about 2% of the row.
inline constexpr std::int64_t narrow_embedding_gradient_tokens = 32;

}  // namespace goldshard::bounds
