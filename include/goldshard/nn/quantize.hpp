#pragma once

#include <cstdint>

#include <goldshard/core/slice.hpp>
#include <goldshard/tensor/tensor.hpp>

// Affine quantization, with the formula and the packing of MLX on the CPU: an element is
// code · scale + bias, and a group of neighbours along the last axis shares one scale and bias.
namespace goldshard {

struct Quantization {
  /// Of a code: 2, 3, 4, 5, 6 or 8.
  int bits = 4;
  /// 32, 64 or 128.
  std::int64_t group_size = 64;
};

/// A tensor [..., In], stored as MLX stores it.
class QuantizedTensor {
 public:
  /// `codes` is u32 [..., In · bits / 32]; `scales` and `biases` are [..., In / group_size], and
  /// both f32, f16 or bf16. Throws InputError if they do not fit together.
  QuantizedTensor(Tensor codes, Tensor scales, Tensor biases, const Quantization& format);

  /// Each row is one stream of bits, in which code i starts at bit i · bits.
  [[nodiscard]] const Tensor& codes() const { return codes_; }
  [[nodiscard]] const Tensor& scales() const { return scales_; }
  [[nodiscard]] const Tensor& biases() const { return biases_; }
  [[nodiscard]] const Quantization& format() const { return format_; }

  /// Of the tensor that this stands for.
  [[nodiscard]] Shape shape() const;
  [[nodiscard]] DType dtype() const { return scales_.dtype(); }

  /// Of the codes, scales and biases together.
  [[nodiscard]] std::int64_t byte_count() const;

 private:
  Tensor codes_;
  Tensor scales_;
  Tensor biases_;
  Quantization format_;
};

/// `w` is f32, f16 or bf16, is finite, and has two or more axes, the last a whole number of groups.
[[nodiscard]] QuantizedTensor quantize(const Tensor& w, const Quantization& format = {});

/// Each code · scale + bias, rounded once.
[[nodiscard]] Tensor dequantize(const QuantizedTensor& w);

/// A copy of the codes, scales and biases of `part`: nothing is quantized again. Throws InputError
/// if `part` cuts a group.
[[nodiscard]] QuantizedTensor slice(const QuantizedTensor& global, const Slice& part);

}  // namespace goldshard
