#pragma once

#include <optional>
#include <string>

#include <goldshard/nn/block_formats.hpp>
#include <goldshard/parallel/context.hpp>

// Linear layers that multiply operands of 8 or 4 bits, forward and backward, and have the dense
// bits under any split. docs/low-precision.md defines them.
namespace goldshard {

enum class LinearFormat {
  /// e4m3, and e5m2 for gradients, with one scale for each sequence and for each weight.
  fp8,
  mxfp8,
  mxfp4,
  nvfp4
};

[[nodiscard]] std::string to_string(LinearFormat format);

/// An option of `ColumnParallelLinear` and `RowParallelLinear`, whose input must then be
/// [B, T, features]. Each of the three products quantizes its operands in blocks along the axis
/// that it sums over, and adds the decoded products exactly. The ranks exchange maxima for that.
struct LowPrecision {
  LinearFormat format;
  ScaleRule rule = ScaleRule::ocp;
  /// Needed if the rank holds only some positions of its sequences. Without it,
  /// `backward` through a `ContextSplit` throws InputError.
  std::optional<ContextSplit> context = {};
};

}  // namespace goldshard
