#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <goldshard/nn/mma.hpp>

// How tensor cores add, after Khattak and Mikaitis, Accurate Models of NVIDIA Tensor Cores.
namespace goldshard {

struct TensorCore {
  std::vector<Hardware> gpus;
  std::vector<DType> operands;
  DType result;
  /// How many products are added at once.
  std::int64_t block;
  /// The fraction bits that those keep, counted from the largest exponent among them.
  int aligned_bits;
  /// The fraction bits of each block's sum.
  int result_bits;
  /// The least that the largest exponent is taken to be.
  int least_exponent;
  /// What the measurements leave open.
  const char* caveat = nullptr;
  /// Whether the GPU widens the operands, and runs this model for f16 on them.
  bool is_emulated = false;
};

[[nodiscard]] const std::vector<TensorCore>& tensor_cores();
/// Throws InputError if that combination was never measured.
[[nodiscard]] const TensorCore& tensor_core(Hardware gpu, DType operands, DType result);

/// The exponent of a float type's least normal value.
[[nodiscard]] constexpr int least_normal_exponent(DType dtype) {
  if (dtype == DType::f8e4m3) return -6;
  return dtype == DType::f16 || dtype == DType::f8e5m2 ? -14 : -126;
}

/// The model itself: c + a · b, for values of the dtype `operands`.
[[nodiscard]] double tensor_core_dot(const TensorCore& core, DType operands,
                                     std::span<const double> a, std::span<const double> b,
                                     double c);

/// The same for each element of c [..., M, N], a [..., M, K] and b [..., K, N], but vectorized.
[[nodiscard]] Tensor tensor_core_product(const TensorCore& core, const Tensor& a, const Tensor& b,
                                         const Tensor& c);

}  // namespace goldshard
