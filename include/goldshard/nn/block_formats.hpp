#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <goldshard/tensor/tensor.hpp>

// Floats of 8 or 4 bits with scales: an element is code · block's scale · tensor's scale. Blocks
// are neighbours along the last axis, and a row's last one may be short. docs/low-precision.md
// defines every bit.
namespace goldshard {

enum class BlockFormat {
  /// No blocks, only a scale for the tensor: Transformer Engine's current scaling.
  fp8_e4m3,
  fp8_e5m2,
  /// 32 e4m3 or e2m1 codes share a power of two.
  mxfp8,
  mxfp4,
  /// 16 e2m1 codes share an e4m3 scale, and the tensor has one too.
  nvfp4
};

[[nodiscard]] std::string to_string(BlockFormat format);
/// How many elements share a scale; 1 where there are no blocks.
[[nodiscard]] std::int64_t block_length(BlockFormat format);

/// How a block's scale follows from its largest magnitude.
enum class ScaleRule {
  /// Rounded down, so the largest element may be clipped. For nvfp4, torchao's arithmetic.
  ocp,
  /// Rounded up. For nvfp4, Transformer Engine's arithmetic.
  nvidia
};

struct BlockOptions {
  ScaleRule rule = ScaleRule::ocp;
  /// The magnitude that sets the tensor's scale, by default the largest in `x`. It broadcasts to
  /// [..., 1], so rows may have their own. MX formats have no use for it.
  std::optional<Tensor> amax = {};
};

/// A tensor [..., K] in one of those formats. It stands for `values * tensor_scale`.
struct BlockQuantized {
  /// f8e4m3 or f8e5m2 [..., K], or f4e2m1x2 [..., ⌈K / 2⌉].
  Tensor codes;
  /// f8e8m0 or f8e4m3 [..., blocks]. Empty where there are no blocks.
  Tensor scales;
  /// f32 [..., K]: each code times its block's scale, which is exact.
  Tensor values;
  /// f32, in the shape of `amax`. For MX formats it is 1.
  Tensor tensor_scale;
};

/// `x` is f32, f16 or bf16. Given `amax`, a block depends on nothing outside itself.
[[nodiscard]] BlockQuantized block_quantize(const Tensor& x, BlockFormat format,
                                            const BlockOptions& options = {});

/// The values of codes or scales, as f32. Pairs double the last axis, the low nibble first.
[[nodiscard]] Tensor decode_codes(const Tensor& codes);

/// Scales of one byte [..., blocks], as tensor cores read them: one axis of tiles, each of 128 rows
/// by 4 blocks, padded with zero bytes.
[[nodiscard]] Tensor swizzle_scales(const Tensor& scales);
/// The inverse, to scales of that `shape`.
[[nodiscard]] Tensor unswizzle_scales(const Tensor& swizzled, const Shape& shape);

}  // namespace goldshard
