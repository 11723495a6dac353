#pragma once

#include <optional>

#include <goldshard/autodiff/variable.hpp>
#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/random.hpp>

// Composites: fixed sequences of primitives in f32, which docs/numerics.md spells out.
namespace goldshard {

[[nodiscard]] Variable relu(const Variable& x);
[[nodiscard]] Variable silu(const Variable& x);
/// The form with erf, and GPT-2's approximation with tanh.
[[nodiscard]] Variable gelu(const Variable& x);
[[nodiscard]] Variable gelu_tanh(const Variable& x);
/// log(1 + exp(x)), which does not overflow. Above 20 it is x, as in PyTorch.
[[nodiscard]] Variable softplus(const Variable& x);

struct GateClamp {
  double limit = 7;
  double alpha = 1.702;
};
/// gpt-oss's gate: (u + 1) · g · sigmoid(alpha · g), where g is `gate` capped at the limit, and u
/// is `up` clamped to ± the limit. The two have one shape and dtype.
[[nodiscard]] Variable clamped_swiglu(const Variable& gate, const Variable& up,
                                      const GateClamp& clamp = {});

/// cap · tanh(x / cap), which keeps values within ±cap.
[[nodiscard]] Variable softcap(const Variable& x, double cap);

/// exp(x) / Σ exp(x), along the last axis.
[[nodiscard]] Variable softmax(const Variable& x);
/// x - log Σ exp(x), along the last axis. It stays finite where `softmax` underflows to 0.
[[nodiscard]] Variable log_softmax(const Variable& x);
/// Normalizes the last axis to mean 0 and variance 1, and applies `weight` and `bias`.
[[nodiscard]] Variable layer_norm(const Variable& x, const Variable& weight, const Variable& bias,
                                  double eps = 1e-5);
/// Divides by the root mean square of the last axis, and multiplies by `weight`.
[[nodiscard]] Variable rms_norm(const Variable& x, const Variable& weight, double eps = 1e-6);
/// Gemma's form, whose gain is 1 + weight.
[[nodiscard]] Variable offset_rms_norm(const Variable& x, const Variable& weight,
                                       double eps = 1e-6);

struct DropoutOptions {
  double probability = 0;
  RandomKey key = {};
  /// Which part of the global tensor the input is, so that any split drops the same elements.
  /// Without it, `backward` throws InputError where the graph shows that the input is only a part.
  std::optional<Slice> slice = {};
};

/// Zeroes elements at random, and divides the others by 1 - probability.
[[nodiscard]] Variable dropout(const Variable& x, const DropoutOptions& options);
/// True where `dropout` keeps an element of a tensor of this shape.
[[nodiscard]] Tensor dropout_mask(const Shape& shape, const DropoutOptions& options);

}  // namespace goldshard
