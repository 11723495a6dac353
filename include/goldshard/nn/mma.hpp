#pragma once

#include <optional>
#include <string>

#include <goldshard/tensor/tensor.hpp>

namespace goldshard {

enum class Hardware { v100, a100, ada, h100, b200 };

[[nodiscard]] std::string to_string(Hardware hardware);

struct MmaOptions {
  /// What the sums start from, [..., M, N]. It is first rounded to `dtype`.
  std::optional<Tensor> c = {};
  /// Of the accumulator and the result: f32 or f16.
  DType dtype = DType::f32;
};

/// a [..., M, K] times b [K, N] or [..., K, N], with the bits of that GPU's tensor cores going
/// along K in order. The operands share a dtype, and f32 means TF32.
///
/// It is a model of published measurements; docs/low-precision.md says how far they reach. Throws
/// InputError for dtypes that were not measured on that GPU.
[[nodiscard]] Tensor mma(const Tensor& a, const Tensor& b, Hardware hardware,
                         const MmaOptions& options = {});

}  // namespace goldshard
