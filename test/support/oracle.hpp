#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <goldshard/tensor/tensor.hpp>

// Exact arithmetic for tests. It shares no code with the library, and is slow and obvious.
namespace goldshard::test {

/// Adds doubles without rounding, one bit at a time.
class ExactSum {
 public:
  void add(double x);
  /// The total ÷ `divisor`, rounded to nearest, ties to even, in f32, f16 or bf16.
  [[nodiscard]] double round(DType dtype, int divisor = 1) const;
  /// Whether the total is finite, and at most `bound` in magnitude.
  [[nodiscard]] bool is_within(double bound) const;

 private:
  std::vector<std::int64_t> ones_ = std::vector<std::int64_t>(800);  // [i] counts 2^(i - 400).
  double non_finite_ = 0;
};

/// a [M, K] times b [K, N], plus `bias` [N] unless that is empty.
[[nodiscard]] Tensor exact_matmul(const Tensor& a, const Tensor& b, DType dtype,
                                  const Tensor& bias = {});

/// x [M, K] added over K, and divided.
[[nodiscard]] Tensor exact_row_sums(const Tensor& x, DType dtype, int divisor = 1);

/// "normal", "wide", "subnormal", "sparse", "cancelling", "near-tie" and "non-finite".
[[nodiscard]] const std::vector<std::string>& data_kinds();

/// Operands of a matmul, [M, K] and [K, N], that are hard to sum in the way that `kind` says.
/// The rows of the first are hard to sum on their own, too.
[[nodiscard]] std::pair<Tensor, Tensor> hard_operands(const std::string& kind, const Shape& mkn,
                                                      DType dtype, std::uint64_t seed);

/// Random sizes that add up to `size`. They are uneven, and some are 0.
[[nodiscard]] std::vector<std::int64_t> ragged_sizes(std::int64_t size, int parts,
                                                     std::uint64_t seed);

}  // namespace goldshard::test
