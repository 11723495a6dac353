#pragma once

#include <cmath>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

namespace goldshard::sampling {

/// A failure stands only once so many samples have been taken. A pass needs no more than it has.
inline constexpr int full_samples = 16;

/// An error over a σ from so many samples follows Student's t. This is as rare there as `z` would
/// be.
[[nodiscard]] inline double students_limit(double z, double samples) {
  return std::sqrt(samples * std::expm1(z * z / samples));
}

/// What some samples of a tensor's errors say about those of a correct kernel.
struct Scatter {
  /// f64: σ of each element, and the larger σ by which a single element is judged.
  Tensor stddev;
  Tensor peak;
  /// The part of σ that may be one error: for each row, and for the whole tensor.
  std::vector<double> in_row;
  double in_all = 0;
};

/// Each of `errors` has the shape of `truth`. There must be none, or at least two.
[[nodiscard]] Scatter scatter_of(const Tensor& truth, const std::vector<Tensor>& errors);

/// The length of the rows that `Scatter` means. A vector is one row.
[[nodiscard]] inline std::int64_t row_length(const Tensor& x) {
  return x.ndim() == 0 || x.numel() == 0 ? 1 : x.size(-1);
}

}  // namespace goldshard::sampling
